"""Another tool's prompts, as an archive of ours. The backbone is not loaded."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.specs.prompt import Prompt, is_lora
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.config.yaml_io import BACKBONE_KEY
from megatron_ptune.data.tokenization.chat_template import read_chat_template
from megatron_ptune.data.tokenization.loading import load_tokenizer, tokenizer_folder
from megatron_ptune.formats.config_files.reading import read_config
from megatron_ptune.formats.format import FORMATS, ForeignPrompts, format_names
from megatron_ptune.formats.megatron_adapter import read_megatron_adapter
from megatron_ptune.formats.storage.archive import Archive, StoredTask, read_archive
from megatron_ptune.formats.storage.matching import record_backbone
from megatron_ptune.formats.storage.private_texts import with_texts
from megatron_ptune.formats.storage.stored_schema import TuningRecord
from megatron_ptune.model.backbone import Backbone, open_backbone
from megatron_ptune.model.methods import check_fits, prompt_method
from megatron_ptune.pretrained.opening import is_adapter_checkpoint
from megatron_ptune.tasks.checks.tasks import check_choices_are_listed
from megatron_ptune.tasks.resolve.specs import resolve_task, resolve_task_defaults
from megatron_ptune.utils.errors import UserError


def read_any_archive(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Archive:
    """Returns our archive, or one that needs no import, with only the backbone overridden."""
    path = Path(path).expanduser()
    for format_ in FORMATS.values():
        if format_.loads_in_place and format_.recognises(path):
            kept = [override for override in overrides if override.startswith(f"{BACKBONE_KEY}=")]
            return _as_archive(format_.read(path), kept)
    return with_texts(read_archive(path), path)


def import_prompts(
    path: str | os.PathLike[str], overrides: Sequence[str], task: str | None = None
) -> Archive:
    """Returns another tool's prompts as an archive. `task` names a lone task that has no name."""
    path = Path(path).expanduser()
    foreign = _read_foreign(path)
    if task is not None:
        template, *others = foreign.settings["task_templates"]
        if others:
            raise UserError(
                f"{foreign.origin} has several tasks, and all are imported. Leave --task out."
            )
        renamed = {"task_templates": [template | {"taskname": task}]}
        foreign = replace(foreign, settings=foreign.settings | renamed)
    return _as_archive(_with_chat(foreign, overrides), overrides)


def _read_foreign(path: Path) -> ForeignPrompts:
    format_ = next((FORMATS[x] for x in format_names() if FORMATS[x].recognises(path)), None)
    if format_ is None and is_adapter_checkpoint(str(path)):
        return read_megatron_adapter(path)
    if format_ is None and path.is_dir():
        raise UserError(
            f"{path} has no adapter_config.json. Name the folder of an adapter from PEFT, NeMo 2 "
            "or Megatron-Bridge, or a .nemo."
        )
    return (format_ or FORMATS["nemo"]).read(path)  # NeMo's files can have any name


def _with_chat(foreign: ForeignPrompts, overrides: Sequence[str]) -> ForeignPrompts:
    """Returns it with a chat for its task, if it may be one and the user has given no template."""
    keys = {override.partition("=")[0].rpartition(".")[2] for override in overrides}
    if not foreign.may_chat or "prompt_template" in keys:
        return foreign
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    model = _config_of(foreign, general).model
    backbone = _open_backbone_of(foreign, model)
    own = read_chat_template(tokenizer_folder(model.tokenizer, backbone.pretrained))
    if backbone.architecture.has_encoder or not (foreign.chat_template or own):
        return foreign
    chat = {
        "taskname": model.task_templates[0].taskname,
        **({"answer_field": "output"} if "user" in keys else {"messages_field": "messages"}),
        "total_virtual_tokens": 0,
        "chat_template": foreign.chat_template,
    }
    return replace(foreign, settings=foreign.settings | {"task_templates": [chat]})


def _config_of(foreign: ForeignPrompts, overrides: Sequence[str]) -> Config:
    settings = as_literal({"model": foreign.settings})  # only the user's overrides interpolate
    return read_config(settings, overrides, origin=str(foreign.origin))


def _as_archive(foreign: ForeignPrompts, overrides: Sequence[str]) -> Archive:
    config = _config_of(foreign, overrides)
    backbone = _open_backbone_of(foreign, config.model)
    architecture, model = backbone.architecture, config.model
    prompts = foreign.prompts(backbone)
    tokenizer = load_tokenizer(model.tokenizer, backbone.pretrained)
    if foreign.is_for_t5 not in (None, architecture.has_encoder) or not architecture.generates:
        kind = "T5" if foreign.is_for_t5 else "a decoder"
        raise backbone.folder.error(
            f"the prompt is for {kind}. Give its own backbone with --backbone"
        )
    if foreign.check_backbone is not None:
        foreign.check_backbone(backbone, tokenizer)
    if not architecture.has_encoder:
        unread = (
            "decoder_seq_length",
            "data.add_sentinel_to_input",
            "data.decoder_starts_with_pad",
        )
        model = model.with_values(dict.fromkeys(unread))
    if len(model.task_templates) != len(prompts):
        raise UserError(f"model.task_templates should have {len(prompts)}, one for each prompt.")

    # NeMo, and an export that does not say, split the text at its markers.
    model = model.with_values({"data.tokenization_version": model.data.tokenization_version or 1})
    task_defaults = resolve_task_defaults(model, model.data, backbone, tokenizer)
    tuning = TuningRecord(method=foreign.method, step=0, **asdict(WeightFormat.of(model)))
    tasks = {}
    for task, prompt in zip(map(TaskRequest.of, model.task_templates), prompts, strict=True):
        check_choices_are_listed(task)
        method = prompt_method(prompt)
        depth = None if method is None else method.depth
        spec = resolve_task(task, task_defaults, depth, backbone, tokenizer, model.tokenizer)
        spec = replace(spec, has_adapter=any(map(is_lora, prompt)))
        check_fits(spec.name, prompt, architecture)
        _check_values(spec, 0 if method is None else method.virtual_tokens, prompt)
        tasks[spec.name] = StoredTask(spec, tuning, prompt, foreign.encoder)
    row_format = {f"data.{key}": x for key, x in task_defaults.row_format.settings().items()}
    config = config.with_values({"model": model.with_values(row_format)})
    return Archive(
        backbone=record_backbone(backbone, fingerprint=None),
        tokenizer=tokenizer.spec,
        tokenizer_source=model.tokenizer.model_dump(exclude_none=True),
        speech_encoder=model.speech_encoder,
        defaults=task_defaults,
        tasks=tasks,
        provenance=config.model_dump(mode="json"),
    )


def _open_backbone_of(foreign: ForeignPrompts, model: ModelConfig) -> Backbone:
    name, revision = model.language_model_path, model.language_model_revision
    is_local = Path(name).expanduser().exists()
    if name.endswith(".nemo") and not is_local:
        raise UserError(
            f"{foreign.origin} was tuned on {name}, which is not there. Give it with --backbone."
        )
    if name == foreign.settings["language_model_path"] and not is_local:
        revision = revision or foreign.revision
    return open_backbone(name, revision)


def _check_values(task: TaskSpec, found: int, prompt: Prompt) -> None:
    length = task.virtual_tokens
    if found != length:
        raise UserError(
            f"The prompt of {task.name!r} has {found} virtual tokens, and its template "
            f"{length}. Set its total_virtual_tokens to {found}."
        )
    if not all(np.isfinite(array).all() for array in prompt.values()):
        raise UserError(f"The prompt of {task.name!r} is not finite: its run had diverged.")
