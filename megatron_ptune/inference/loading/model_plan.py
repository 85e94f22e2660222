"""What inference starts from: the plan of an archive, a checkpoint or a bare backbone."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.load_schema import LoadConfig, check_load_overrides
from megatron_ptune.config.schema import Config
from megatron_ptune.config.specs.execution import KernelRequest, Placement
from megatron_ptune.config.specs.external import ExternalEncoder
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.prompt import PROJECTOR, Prompt
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.config.yaml_io import load_settings
from megatron_ptune.data.speech import open_encoder
from megatron_ptune.data.token_cache import TokenCache
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.config_files.nemo_training import adapt_nemo_settings
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.formats.storage.archive import ARCHIVE_NAME, Archive
from megatron_ptune.formats.storage.archive_editing import have_same_tokens
from megatron_ptune.formats.storage.checkpoint import is_checkpoint, read_checkpoint
from megatron_ptune.inference.loading.overrides import Overrides
from megatron_ptune.inference.loading.weight_choice import notice_other_format, with_tuned_format
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.placement.placement import (
    check_implemented,
    kernel_request,
    place_backbone,
)
from megatron_ptune.pretrained.opening import is_adapter_checkpoint, open_pretrained, with_base
from megatron_ptune.tasks.resolve.specs import resolve_task_defaults
from megatron_ptune.tasks.resolve.splits import token_cache_for
from megatron_ptune.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """A backbone with its tasks and a checked layout, before torch or any weights are loaded."""

    backbone: Backbone
    placement: Placement
    kernels: KernelRequest
    tokenizer: Tokenizer
    tasks: Mapping[str, TaskSpec]
    plain: TaskSpec
    """The spec of whole prompts, which have no task."""
    external_encoder: ExternalEncoder
    token_cache: TokenCache
    audio_shards: Sequence[str]
    columns: Sequence[str]
    encoding: str | None
    allow_other_backbone: bool
    archive: Archive | None = None
    path: Path | None = None

    @cached_property
    def prompts(self) -> dict[str, Prompt]:
        return {} if self.archive is None else self.archive.prompts

    @property
    def speech_tasks(self) -> set[str]:
        return {name for name, prompt in self.prompts.items() if PROJECTOR in prompt}


def open_tuned(
    path: str | os.PathLike[str], overrides: Sequence[str], used: Collection[str] | None = None
) -> ModelPlan:
    """Returns the plan of an archive, a finished run's folder, or a checkpoint.

    The backbone takes the form that the `used` tasks were tuned through; by default, all are used.
    A Megatron adapter checkpoint has no prompts. The backbone that overrides name is its base.
    """
    path = Path(path).expanduser()
    if not is_checkpoint(path) and is_adapter_checkpoint(str(path)):
        return open_bare(overrides, adapter=str(path))
    archive = _read_tuned(path, overrides)
    given = Overrides(archive, overrides)
    backbone, placement = place_backbone(given.config.model, given.config.trainer)
    in_use = [task for name, task in archive.tasks.items() if used is None or name in used]
    model = with_tuned_format(given.config.model, in_use, given.keys)
    notice_other_format(in_use, WeightFormat.of(model))
    config, tokenizer = given.config.with_values({"model": model}), Tokenizer(archive.tokenizer)
    tasks = given.tasks(backbone, tokenizer)
    defaults = given.defaults(archive.defaults, backbone, tokenizer)
    plan = model_plan(config, backbone, placement, tokenizer, tasks, defaults)
    is_a_run = (path / ARCHIVE_NAME).is_file()
    return replace(plan, archive=archive, path=path / ARCHIVE_NAME if is_a_run else path)


def open_beside(base: ModelPlan, path: Path, overrides: Sequence[str]) -> ModelPlan:
    """Returns the plan of an archive on the backbone of `base`, without opening its own."""
    archive = _read_tuned(path, overrides)
    if not have_same_tokens(archive.tokenizer, base.tokenizer.spec):
        raise UserError(
            f"{path} has other tokens than {base.backbone.folder.name}: it was tuned on "
            f"{archive.backbone.name}. Give it a server of its own."
        )
    given, stored = Overrides(archive, overrides), archive.tasks.values()
    wanted = WeightFormat.of(with_tuned_format(given.config.model, stored, given.keys))
    loaded = base.kernels.weight_format
    if archive.prompts and wanted != loaded:
        raise UserError(
            f"{path} was tuned through {wanted}, and this server has {loaded}. Give it a server "
            f"of its own, or choose for all archives, as with {loaded.overrides}."
        )
    notice_other_format(stored, loaded)
    tasks = given.tasks(base.backbone, base.tokenizer)
    if archive.tokenizer != base.tokenizer.spec:
        tasks = [replace(x, tokenizer=x.tokenizer or archive.tokenizer) for x in tasks]
    return replace(base, tasks={x.name: x for x in tasks}, archive=archive, path=path)


def saved_layout(path: Path, overrides: Sequence[str]) -> Layout:
    """Returns the layout that the backbone of some stored prompts was saved at."""
    model = Overrides(_read_tuned(path, overrides), overrides).config.model
    return open_pretrained(model.language_model_path, model.language_model_revision).saved_layout


def _read_tuned(path: Path, overrides: Sequence[str]) -> Archive:
    return (
        read_checkpoint(path).archive if is_checkpoint(path) else read_any_archive(path, overrides)
    )


def open_bare(overrides: Sequence[str], adapter: str | None = None) -> ModelPlan:
    """Returns the plan of a backbone without tasks, or of a Megatron `adapter` over its base."""
    overrides = check_load_overrides(overrides)
    given = as_literal({"model": {"language_model_path": adapter} if adapter else {}})
    choose = with_base if adapter else None
    config = load_settings(LoadConfig, given, overrides, "config", adapt_nemo_settings, choose)
    model = config.model
    backbone, placement = place_backbone(model, config.trainer)
    tokenizer = load_tokenizer(model.tokenizer, backbone.pretrained)
    data = DataConfig(max_seq_length=model.data.max_seq_length)
    task_defaults = resolve_task_defaults(model, data, backbone, tokenizer)
    return model_plan(config, backbone, placement, tokenizer, [], task_defaults)


def model_plan(
    config: Config | LoadConfig,
    backbone: Backbone,
    placement: Placement,
    tokenizer: Tokenizer,
    tasks: Iterable[TaskSpec],
    plain_defaults: TaskDefaults,
) -> ModelPlan:
    """Returns the plan of resolved tasks, with the config's kernels and ways to read data."""
    model, token_cache = config.model, token_cache_for(config.model.data)
    plain = TaskSpec(
        name="plain",
        objective="generation",
        template=Template(prompt_template="{prompt}", answer_only_loss=False),
        row_format=plain_defaults.row_format,
        depth=None,
        decoding=plain_defaults.decoding,
        decoder_seq_length=plain_defaults.decoder_seq_length,
    )
    kernels = kernel_request(model, config.trainer)
    check_implemented(kernels, backbone.architecture)
    # At inference enable_flash_decode is an alias of use_flash_attention, and false in either wins.
    switches = kernels.flash_attention, plain.decoding.enable_flash_decode
    flash = min((x for x in switches if x is not None), default=None)
    return ModelPlan(
        backbone=backbone,
        placement=placement,
        kernels=replace(kernels, flash_attention=flash),
        tokenizer=tokenizer,
        tasks={task.name: task for task in tasks},
        plain=plain,
        external_encoder=open_encoder(model.speech_encoder, token_cache.folder),
        token_cache=token_cache,
        audio_shards=model.data.test_audio_path,
        columns=model.data.columns,
        encoding=model.data.encoding,
        allow_other_backbone=model.allow_other_backbone,
    )
