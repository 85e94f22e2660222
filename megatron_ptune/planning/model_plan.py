"""What inference starts from: an archive, a checkpoint, an untuned config or a bare backbone."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ptune.backbones.backbone import Backbone, open_backbone
from megatron_ptune.config.inference import PredictConfig
from megatron_ptune.config.schema import Config
from megatron_ptune.config.task import Depth
from megatron_ptune.config.trainer_section import TrainerConfig
from megatron_ptune.config.yaml_io import (
    ConfigSource,
    backbone_override,
    load_settings,
    stored_settings,
)
from megatron_ptune.interop.importing import read_any_archive
from megatron_ptune.parallel.layout import launched_ranks
from megatron_ptune.planning.ineffective import settle_tasks
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive, is_nemo
from megatron_ptune.specs.prompt import Prompt, depths_of
from megatron_ptune.specs.vocabulary import TokenizerSpec
from megatron_ptune.storage.archive import BackboneRecord, archive_path
from megatron_ptune.storage.checkpoint import read_checkpoint
from megatron_ptune.storage.manifest import MANIFEST
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError

# These describe the machine that tuned the prompts, not the prompts.
_MACHINE_KEYS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "pipeline_model_parallel_split_rank",
    "data_parallel_size",
    "sequence_parallel",
    "matmul",
    "use_flash_attention",
    "transformer_engine",
    "fp8",
    "allow_other_backbone",
)
_INFERENCE_KEY = re.compile(
    r"trainer\.(devices|accelerator|precision|timeout)"
    rf"|model\.({'|'.join(_MACHINE_KEYS)}|language_model_\w+|speech_encoder|share_prefix|decoder_seq_length)"
    r"|model\.(inference(\..*)?|tokenizer(\..*)?)"
    r"|model\.data\.(max_seq_length|index_mapping_dir|memmap_workers|test_audio_path)"
    r"|model\.task_templates(\.\d+|\[\d+\])\.(choices|tokens_to_generate|truncate_field)"
)


@dataclass(frozen=True)
class Source:
    """Its layout has been checked, and neither torch nor any weights are loaded yet."""

    config: Config
    backbone: Backbone
    prompts: dict[str, Prompt] = field(default_factory=dict)
    tuned_on: BackboneRecord | None = None
    tokenizer: Tokenizer | None = None
    """None when it is the backbone's, or the one that the config names."""
    path: Path | None = None

    @property
    def depths(self) -> dict[str, Depth]:
        return depths_of(self.prompts)


def open_tuned(path: str | os.PathLike[str], overrides: Sequence[str]) -> Source:
    """An archive, a finished run's folder, or a checkpoint with its prompts as they were then."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists():
        checkpoint = read_checkpoint(path)
        stored, record, prompts = (
            checkpoint.config,
            checkpoint.state.backbone,
            checkpoint.last_prompts,
        )
        stored.model.task_templates = stored.model.new_templates
        stored.model.language_model_path = record.name
        tokenizer = Tokenizer(TokenizerSpec(checkpoint.tokenizer, checkpoint.state.special_tokens))
    else:
        path = path if is_nemo(path) else archive_path(path)
        archive = read_any_archive(path, overrides)
        stored, record = archive.config, archive.backbone
        prompts = {name: t.prompt for name, t in archive.tasks.items() if t.arrays}
        tokenizer = Tokenizer(TokenizerSpec(archive.tokenizer, archive.special_tokens))

    stored.trainer, stored.model.language_model_revision = TrainerConfig(), None
    stored.model.data.index_mapping_dir = stored.model.data.memmap_workers = None
    stored.model.data.test_audio_path = []
    settings = stored_settings(stored)
    settings["model"] |= dict.fromkeys(_MACHINE_KEYS)
    config = load_settings(Config, settings, _for_inference(overrides))
    if config.model.tokenizer != stored.model.tokenizer:
        raise UserError("model.tokenizer: the archive brings its own. Leave the setting out.")
    if any(task.choices == "auto" for task in config.model.task_templates):
        raise UserError("choices: auto reads the training answers. At inference, list the choices.")
    for task, own in zip(config.model.task_templates, stored.model.task_templates, strict=True):
        if task.has_head and task.choices != own.choices:
            raise UserError(f"The choices of {task.taskname!r} are its head's, and cannot change.")
    record.pin(config.model)
    return Source(config, open_backbone(config), prompts, record, tokenizer, path)


def open_untuned(source: ConfigSource, overrides: Sequence[str]) -> Source:
    """A training config's tasks with no virtual tokens: the baseline that tuning has to beat."""
    config = load_settings(Config, source, [*map(_full_key, overrides)])
    model = config.model
    if model.restore_path is not None:
        archive = read_any_archive(
            model.restore_path, backbone_override(model.language_model_path or None)
        )
        model.language_model_path = model.language_model_path or archive.backbone.name
        given = {task.taskname: task for task in model.task_templates}
        model.new_tasks = model.new_tasks or [name for name in given if name not in archive.tasks]
        stored = {name: task.template for name, task in archive.tasks.items()}
        given = {name: x for name, x in given.items() if name in model.new_tasks}
        model.task_templates = list((stored | given).values())
    # A trained head has no untuned form, which is an error only if there is no other task.
    if others := [task for task in model.task_templates if not task.has_head]:
        heads = {task.taskname for task in model.task_templates if task.has_head}
        model.task_templates = others
        model.new_tasks = [name for name in model.new_tasks if name not in heads]
    model.virtual_prompt_style = "no-prompts"
    settle_tasks(model)
    return Source(config, open_backbone(config))


def open_bare(overrides: Sequence[str]) -> Source:
    config = load_settings(Config, {"model": {}}, _for_inference(overrides))
    return Source(config, open_backbone(config))


def backbones_own_layout(config: PredictConfig, overrides: Sequence[str]) -> list[str]:
    """A size of -1 is the one that a .nemo backbone was saved at, if there are ranks for that."""
    keys = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
    sizes, path = {key: getattr(config, key) or 1 for key in keys}, config.virtual_prompt_model_file
    if -1 not in sizes.values() or Path(path, MANIFEST).exists():
        return []
    if not is_nemo(name := read_any_archive(path, overrides).backbone.name):
        return []
    sizes |= {
        key: getattr(NemoArchive(name).layout, key.split("_")[0])
        for key in keys
        if sizes[key] == -1
    }
    fits = (launched_ranks() or config.trainer.devices or 1) % math.prod(sizes.values()) == 0
    return [f"model.{key}={size}" for key, size in sizes.items()] if fits else []


def _full_key(override: str) -> str:
    return f"model.{override}" if override.startswith("inference.") else override


def _for_inference(overrides: Sequence[str]) -> list[str]:
    full = [_full_key(override) for override in overrides]
    for key, is_set, _ in (override.partition("=") for override in full):
        if is_set and not _INFERENCE_KEY.fullmatch(key):
            raise UserError(
                f"{key} is not a setting of inference. Those are inference.*, the layout, "
                "trainer.precision, and the others in docs/inference.md."
            )
    return full
