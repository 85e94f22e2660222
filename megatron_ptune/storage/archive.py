"""`prompts.ptune`: finished prompts, with all that is needed to use them. See docs/formats.md."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from megatron_ptune.config.prompt_methods import PTuningConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.specs.prompt import EMBEDDINGS, HEAD_WEIGHT, PROJECTOR, Prompt, virtual_parts
from megatron_ptune.specs.vocabulary import SpecialTokens
from megatron_ptune.storage.manifest import explained_damage, sealed, verified
from megatron_ptune.storage.shards import Arrays, Sharding, Shards, decode, encode
from megatron_ptune.storage.tar import read_tar, write_tar
from megatron_ptune.utils.errors import UserError

ARCHIVE_NAME = "prompts.ptune"


class BackboneRecord(BaseModel):
    name: str
    revision: str | None
    fingerprint: str | None
    """None for imported prompts, whose files do not say which weights they were tuned on."""
    hidden_size: int
    config: dict[str, Any] = {}
    """The content of its config.json."""

    def pin(self, model: ModelConfig) -> None:
        """A model on the hub may have changed. Ask for it as it was, unless told otherwise."""
        if model.language_model_path == self.name:
            model.language_model_revision = model.language_model_revision or self.revision


class TaskRecord(BaseModel):
    """How a task's prompt came to be."""

    method: str
    step: int
    validation: dict[str, float | None] = {}


@dataclass(frozen=True, eq=False)
class StoredEncoder:
    """A p-tuning encoder after its run's last step. Tasks that were tuned together share one."""

    settings: PTuningConfig
    weights: Shards


@dataclass(frozen=True)
class StoredTask:
    template: TaskConfig
    record: TaskRecord
    arrays: Arrays = field(default_factory=dict)
    """The finished prompt; and with an encoder `inputs`, the task's inputs to it."""
    encoder: StoredEncoder | None = None

    @property
    def prompt(self) -> Prompt:
        return {name: array for name, array in self.arrays.items() if name != "inputs"}


@dataclass(frozen=True)
class Archive:
    config: Config
    """That of the run which wrote the archive. Its templates are replaced by those of `tasks`."""
    backbone: BackboneRecord
    tokenizer: str
    special_tokens: SpecialTokens
    tasks: dict[str, StoredTask]

    @property
    def has_speech(self) -> bool:
        return any(PROJECTOR in task.arrays for task in self.tasks.values())

    def current_config(self) -> Config:
        config = self.config.model_copy(deep=True)
        model = config.model
        model.task_templates = [task.template for task in self.tasks.values()]
        model.existing_tasks, model.new_tasks = list(self.tasks), []
        model.language_model_path, model.restore_path = self.backbone.name, None
        return config


class _TaskEntry(TaskRecord):
    encoder: int | None


class _EncoderEntry(BaseModel):
    settings: PTuningConfig
    sharding: Sharding


class _Contents(BaseModel):
    backbone: BackboneRecord
    special_tokens: SpecialTokens
    tasks: list[_TaskEntry]
    """In the order of the config's templates."""
    encoders: list[_EncoderEntry]


def write_archive(path: Path, archive: Archive) -> None:
    tasks = list(archive.tasks.values())
    encoders = list(dict.fromkeys(task.encoder for task in tasks if task.encoder))
    numbers: dict[Any, int] = {encoder: number for number, encoder in enumerate(encoders)}
    contents = _Contents(
        backbone=archive.backbone,
        special_tokens=archive.special_tokens,
        tasks=[_TaskEntry(**t.record.model_dump(), encoder=numbers.get(t.encoder)) for t in tasks],
        encoders=[
            _EncoderEntry(settings=e.settings, sharding=e.weights.sharding) for e in encoders
        ],
    )
    files = {
        "config.json": archive.current_config().model_dump_json(indent=1).encode(),
        "contents.json": contents.model_dump_json(indent=1).encode(),
        "tokenizer.json": archive.tokenizer.encode(),
    }
    for number, task in enumerate(tasks):
        files[f"prompts/{number}.safetensors"] = encode(task.arrays)
    for number, encoder in enumerate(encoders):
        files |= encoder.weights.to_files(f"encoders/{number}/")
    write_tar(path, sealed("archive", files))


def archive_path(path: str | os.PathLike[str]) -> Path:
    """`path` is an archive, or the folder of a finished run."""
    path = Path(path).expanduser()
    return path / ARCHIVE_NAME if path.is_dir() else path


def read_archive(path: str | os.PathLike[str]) -> Archive:
    if Path(path).suffix == ".nemo":
        raise UserError(f"{path} is NeMo's. Make an archive of it first, with `ptune import`.")
    path = archive_path(path)
    files = verified("archive", path, read_tar(path).get)
    with explained_damage(path):
        config = Config.model_validate_json(files["config.json"])
        contents = _Contents.model_validate_json(files["contents.json"])
        encoders = [
            StoredEncoder(e.settings, Shards.from_files(e.sharding, files, f"encoders/{number}/"))
            for number, e in enumerate(contents.encoders)
        ]
        tasks = {}
        templates = config.model.task_templates
        for number, (template, entry) in enumerate(zip(templates, contents.tasks, strict=True)):
            task = StoredTask(
                template,
                TaskRecord(**entry.model_dump(exclude={"encoder"})),
                decode(files[f"prompts/{number}.safetensors"]),
                None if entry.encoder is None else encoders[entry.encoder],
            )
            _check_prompt(task, contents.backbone.hidden_size)
            tasks[template.taskname] = task
        tokenizer = files["tokenizer.json"].decode()
    return Archive(config, contents.backbone, tokenizer, contents.special_tokens, tasks)


def _check_prompt(task: StoredTask, hidden_size: int) -> None:
    if task.record.method == "no-prompts":
        return
    length, parts = task.template.total_virtual_tokens, virtual_parts(task.arrays)
    classes = len(task.template.choice_list)
    is_sound = (
        {len(array) for array in parts.values()} == {length}
        and (EMBEDDINGS not in parts or parts[EMBEDDINGS].shape == (length, hidden_size))
        and (not task.template.has_head or task.arrays[HEAD_WEIGHT].shape == (classes, hidden_size))
        and all(x.dtype == np.float32 and np.isfinite(x).all() for x in task.arrays.values())
    )
    if not is_sound:
        raise ValueError(f"the prompt of {task.template.taskname!r} is misshapen or not finite")
