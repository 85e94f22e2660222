"""`prompts.ptune`: finished prompts, with all that is needed to use them. See docs/formats.md."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.specs.hyperparameters import EncoderSpec
from megatron_ptune.config.specs.prompt import (
    EMBEDDINGS,
    ENCODER_INPUTS,
    HEAD_WEIGHT,
    PROJECTOR,
    Prompt,
    is_lora,
)
from megatron_ptune.config.specs.task_spec import RowFormat, TaskDefaults, TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.template_syntax import Marker
from megatron_ptune.config.specs.vocabulary import SpecialTokens, TokenizerSpec
from megatron_ptune.formats.storage.manifest import (
    Files,
    UnknownNameError,
    explained_damage,
    sealed,
    verified,
)
from megatron_ptune.formats.storage.migrations import migrated
from megatron_ptune.formats.storage.shards import Arrays, Shards, decode_arrays, encode_arrays
from megatron_ptune.formats.storage.stored_schema import (
    BackboneRecord,
    Contents,
    DefaultsRecord,
    EncoderRecord,
    RowFormatRecord,
    TaskRecord,
    TemplateRecord,
    TokenizerRecord,
    TuningRecord,
)
from megatron_ptune.formats.storage.tar import read_tar, write_tar
from megatron_ptune.formats.storage.unfinished_run import refuse_unfinished_run
from megatron_ptune.model.methods import (
    is_trained_array,
    planned_methods,
    prompt_method,
    stored_methods,
)
from megatron_ptune.model.methods.method import NewTask
from megatron_ptune.tasks.objective import OBJECTIVES, without_code
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.hub import explained_hub_errors, hub_name
from megatron_ptune.utils.permissions import EVERYONE, Readers

ARCHIVE_NAME = "prompts.ptune"


@dataclass(frozen=True, eq=False)
class StoredEncoder:
    """A p-tuning encoder after its run's last step. Tasks that were tuned together share one."""

    spec: EncoderSpec
    weights: Shards


@dataclass(frozen=True)
class StoredTask:
    """One task of an archive: its spec, how it was tuned, and its arrays."""

    spec: TaskSpec
    tuning: TuningRecord
    arrays: Arrays = field(default_factory=dict)
    """The finished prompt; and with an encoder `inputs`, the task's inputs to it."""
    encoder: StoredEncoder | None = None

    @property
    def prompt(self) -> Prompt:
        return {name: array for name, array in self.arrays.items() if name != ENCODER_INPUTS}

    def settings(self) -> dict[str, Any]:
        """Returns the entry of `model.task_templates` that it was tuned with."""
        inputs = {"init_from_task", "train_ds", "validation_ds", "test_ds"}
        return self.spec.settings() | self.tuning.model_dump(mode="json", include=inputs)


@dataclass(frozen=True, kw_only=True)
class Archive:
    """Finished tasks, with their tokenizer and a record of the backbone that they are for."""

    backbone: BackboneRecord
    tokenizer: TokenizerSpec
    tokenizer_source: Mapping[str, str]
    speech_encoder: str
    defaults: TaskDefaults
    """The defaults for plain prompts, and for tasks that a later run adds."""
    tasks: dict[str, StoredTask]
    provenance: Mapping[str, Any]
    """The config of the run that wrote it, for people to read. It is never validated."""

    @property
    def prompts(self) -> dict[str, Prompt]:
        return {name: task.prompt for name, task in self.tasks.items() if task.arrays}

    @property
    def has_speech(self) -> bool:
        return any(PROJECTOR in task.arrays for task in self.tasks.values())


def archive_path(path: str | os.PathLike[str]) -> Path:
    """Returns the archive's file, for a path that names it, a finished run or `hf://REPO`."""
    if (name := hub_name(path)) is not None:
        from huggingface_hub import hf_hub_download  # slow to import

        repository, _, revision = name.partition("@")
        with explained_hub_errors(name):
            return Path(hf_hub_download(repository, ARCHIVE_NAME, revision=revision or None))
    path = Path(path).expanduser()
    return path / ARCHIVE_NAME if path.is_dir() else path


def write_archive(path: Path, archive: Archive, readers: Readers = EVERYONE) -> None:
    """Write an archive in the present format version, atomically."""
    write_tar(path, sealed("archive", archive_to_files(archive)), readers)


def read_archive(path: str | os.PathLike[str]) -> Archive:
    """Returns the archive at a path or in a run's folder, from any format version so far."""
    if Path(path).suffix == ".nemo":
        raise UserError(f"{path} is NeMo's. Make an archive of it first, with `ptune import`.")
    path = archive_path(path)
    if path.name == ARCHIVE_NAME and not os.path.lexists(path):
        refuse_unfinished_run(path.parent)
    version, files = verified("archive", path, read_tar(path).get)
    with explained_damage(path):
        return archive_from_files(migrated("archive", version, files))


def archive_to_files(archive: Archive) -> Files:
    """Returns the members of an archive, which a checkpoint has too."""
    tasks = list(archive.tasks.values())
    encoders = list(dict.fromkeys(task.encoder for task in tasks if task.encoder))
    tokenizers = list(dict.fromkeys(task.spec.tokenizer for task in tasks if task.spec.tokenizer))
    special = asdict(archive.tokenizer.special)
    contents = Contents(
        backbone=archive.backbone,
        tokenizer=TokenizerRecord(**special, source=dict(archive.tokenizer_source)),
        speech_encoder=archive.speech_encoder,
        defaults=_defaults_record(archive.defaults),
        tasks=[_task_record(task, encoders, tokenizers) for task in tasks],
        encoders=[EncoderRecord(**asdict(x.spec), sharding=x.weights.sharding) for x in encoders],
    )
    files = {
        "contents.json": contents.model_dump_json(indent=1).encode(),
        "provenance.json": json.dumps(archive.provenance, indent=1).encode(),
        "tokenizer.json": archive.tokenizer.definition.encode(),
    }
    for number, task in enumerate(tasks):
        files[f"prompts/{number}.safetensors"] = encode_arrays(task.arrays)
    for number, tokenizer in enumerate(tokenizers):
        files[f"tokenizers/{number}.json"] = tokenizer.definition.encode()
    for number, encoder in enumerate(encoders):
        files |= encoder.weights.to_files(f"encoders/{number}/")
    return files


def archive_from_files(files: Files) -> Archive:
    """Returns the archive that the members hold. Call it inside `explained_damage`."""
    contents = Contents.model_validate_json(files["contents.json"])
    encoders = [
        StoredEncoder(
            EncoderSpec(**record.model_dump(exclude={"sharding"})),
            Shards.from_files(record.sharding, files, f"encoders/{number}/"),
        )
        for number, record in enumerate(contents.encoders)
    ]
    special = SpecialTokens(**contents.tokenizer.model_dump(exclude={"source"}))
    tasks = {}
    for number, record in enumerate(contents.tasks):
        arrays = decode_arrays(files[f"prompts/{number}.safetensors"])
        encoder = None if record.encoder is None else encoders[record.encoder]
        spec = _task_spec(record, arrays)
        if record.tokenizer is not None:
            definition = files[f"tokenizers/{record.tokenizer}.json"].decode()
            spec = replace(spec, tokenizer=TokenizerSpec(definition, special))
        tasks[record.name] = StoredTask(spec, record.tuning, arrays, encoder)
        _check_prompt(tasks[record.name], contents.backbone.hidden_size)
    if not tasks:
        raise ValueError("it has no task")
    return Archive(
        backbone=contents.backbone,
        tokenizer=TokenizerSpec(files["tokenizer.json"].decode(), special),
        tokenizer_source=contents.tokenizer.source,
        speech_encoder=contents.speech_encoder,
        defaults=_defaults(contents.defaults),
        tasks=tasks,
        provenance=dict(json.loads(files["provenance.json"])),
    )


def _defaults_record(defaults: TaskDefaults) -> DefaultsRecord:
    return DefaultsRecord(
        row_format=RowFormatRecord(**defaults.row_format.settings()),
        decoding=defaults.decoding.model_dump(mode="json"),
        decoder_seq_length=defaults.decoder_seq_length,
    )


def _defaults(record: DefaultsRecord | TaskRecord) -> TaskDefaults:
    _require_known("the option", record.decoding, InferenceConfig.model_fields)
    return TaskDefaults(
        row_format=RowFormat.of(record.row_format.model_dump()),
        decoding=InferenceConfig.model_validate(record.decoding),
        decoder_seq_length=record.decoder_seq_length,
    )


def _task_record(
    task: StoredTask, encoders: list[StoredEncoder], tokenizers: list[TokenizerSpec]
) -> TaskRecord:
    spec = task.spec
    return TaskRecord(
        name=spec.name,
        objective=spec.objective,
        template=TemplateRecord(**asdict(spec.template)),
        options=dict(without_code(spec).options),
        choices=spec.choices,
        choice_temperature=spec.choice_temperature,
        main_fields=spec.main_fields,
        validation_metric=spec.validation_metric,
        tokens_to_generate=spec.tokens_to_generate,
        **dict(_defaults_record(TaskDefaults.of(spec))),
        tuning=task.tuning,
        encoder=None if task.encoder is None else encoders.index(task.encoder),
        tokenizer=None if spec.tokenizer is None else tokenizers.index(spec.tokenizer),
    )


def _task_spec(record: TaskRecord, arrays: Arrays) -> TaskSpec:
    _require_known("the objective", [record.objective], OBJECTIVES)
    objective = OBJECTIVES[record.objective]
    _require_known("the option", record.options, objective.options.model_fields)
    _require_known("the metric", [record.validation_metric], (None, *objective.metrics))
    _require_known("the array", arrays, (ENCODER_INPUTS, *filter(is_trained_array, arrays)))
    method = prompt_method(arrays)
    defaults = _defaults(record)
    spec = TaskSpec(
        name=record.name,
        objective=record.objective,
        template=Template(**record.template.model_dump()),
        options=objective.options.model_validate(record.options).model_dump(),
        row_format=defaults.row_format,
        depth=None if method is None else method.depth,
        has_adapter=any(map(is_lora, arrays)),
        choices=record.choices,
        choice_temperature=record.choice_temperature,
        main_fields=record.main_fields,
        validation_metric=record.validation_metric,
        decoding=defaults.decoding,
        tokens_to_generate=record.tokens_to_generate,
        decoder_seq_length=defaults.decoder_seq_length,
    )
    return without_code(spec)  # also if another program has written the archive


def _require_known(kind: str, names: Iterable[str | None], known: Collection[str | None]) -> None:
    for name in names:
        if name not in known:
            raise UnknownNameError(f"{kind} {name!r}")


def _check_prompt(task: StoredTask, hidden_size: int) -> None:
    spec, arrays = task.spec, task.arrays
    markers = [part for part in spec.template.parts if isinstance(part, Marker)]
    if sorted(x.index for x in markers) != list(range(len(spec.template.virtual_token_splits))):
        raise ValueError(f"the template of {spec.name!r} does not fit its virtual tokens")
    if task.tuning.method == "no-prompts":
        return
    planned = planned_methods(NewTask(spec, OBJECTIVES[spec.objective].has_head, None))
    # Only the width of the backbone is stored. `check_fits` has the rest, once that is opened.
    wide = [arrays[name] for name in (EMBEDDINGS, HEAD_WEIGHT) if name in arrays]
    is_sound = (
        spec.is_tuned
        and set(planned) <= set(stored_methods(arrays))
        and all(array.shape[1:] == (hidden_size,) for array in wide)
        and all(x.dtype == np.float32 and np.isfinite(x).all() for x in arrays.values())
    )
    if not is_sound:
        raise ValueError(f"the prompt of {spec.name!r} is misshapen or not finite")
