"""A NeMo prompt archive or a PEFT adapter, as an archive of ours. No backbone weights are read."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ptune.backbones.families import describe
from megatron_ptune.config.data_section import FRAMING_KEYS
from megatron_ptune.config.schema import Config
from megatron_ptune.config.task import FIRST_MARKER
from megatron_ptune.config.yaml_io import load_settings
from megatron_ptune.data.framing import settle_row_format
from megatron_ptune.interop.formats import peft
from megatron_ptune.interop.nemo.training_config import NEMO_TASK_KEYS, use_nemos_template_defaults
from megatron_ptune.interop.usage import USAGE, stored_usage
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive, is_nemo
from megatron_ptune.pretrained.opening import open_pretrained
from megatron_ptune.specs.prompt import EMBEDDINGS, Prompt, check_fits, virtual_parts
from megatron_ptune.storage.archive import (
    Archive,
    StoredEncoder,
    StoredTask,
    TaskRecord,
    read_archive,
)
from megatron_ptune.storage.matching import record_backbone
from megatron_ptune.storage.shards import Sharding, Shards
from megatron_ptune.tokenization.choice import load_tokenizer
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)

_BACKBONE_KEY = "model.language_model_path"
_NEMO_FRAMING = {"add_bos": False, "add_sentinel_to_input": True, "decoder_starts_with_pad": False}


def read_any_archive(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Archive:
    """Ours, or NeMo's. Of the overrides, only the backbone's place is looked at."""
    if not is_nemo(Path(path)):
        return read_archive(path)
    return import_prompts(path, [x for x in overrides if x.startswith(f"{_BACKBONE_KEY}=")])


def import_prompts(
    path: str | os.PathLike[str], overrides: Sequence[str], task: str | None = None
) -> Archive:
    """`task` names the one task of a source that has no name for it."""
    path = Path(path).expanduser()
    folder = path.parent if path.name.startswith("adapter_") and path.is_file() else path
    if (folder / peft.CONFIG).is_file():
        return _import_adapter(folder, overrides, task)
    if path.is_dir() and not is_nemo(path):
        raise UserError(f"{path} has no {peft.CONFIG}. Name a PEFT adapter's folder, or a .nemo.")
    return _import_nemo(NemoArchive(str(path), "prompts"), overrides, task)


def _import_adapter(folder: Path, overrides: Sequence[str], task: str | None) -> Archive:
    adapter = peft.Adapter(folder)
    model = stored_usage(folder / USAGE) or {
        "task_templates": [_plain_template("adapter", adapter.length)],
        "data": {"bos_after_prompt": True},
    }
    config = _config(folder, model | {"language_model_path": adapter.backbone}, overrides, task)
    name, revision = config.model.language_model_path, config.model.language_model_revision
    if name == adapter.backbone and not Path(name).exists():
        revision = config.model.language_model_revision = revision or adapter.revision
    prompt = adapter.prompt(describe(open_pretrained(name, revision)))
    return _archive(config, [prompt], f"{adapter.method} (from PEFT)", adapter.is_for_t5)


def _import_nemo(source: NemoArchive, overrides: Sequence[str], task: str | None) -> Archive:
    from megatron_ptune.interop.nemo.prompt_tables import read_prompts

    theirs, (tables, encoder) = source.config, read_prompts(source)
    templates = {
        own.get("taskname"): {key: own.get(key) for key in NEMO_TASK_KEYS}
        for own in theirs.get("task_templates") or ()
    }
    if encoder is not None:  # then every task of the same length has that one prompt
        shared = next(iter(tables.values()))
        names = [*(theirs.get("new_tasks") or ()), *(theirs.get("existing_tasks") or ())]
        lengths = {name: templates.get(name, {}).get("total_virtual_tokens") for name in names}
        tables |= {name: shared for name, length in lengths.items() if length == len(shared)}
    if promptless := [str(name) for name in templates if name not in tables]:
        logger.warning(
            f"{source.name} has no prompt for these, which are left out: {', '.join(promptless)}."
        )
    data = theirs.get("data") or {}
    model: dict[str, Any] = {
        "task_templates": [templates.get(x) or _plain_template(x, len(tables[x])) for x in tables],
        "data": {
            key: data.get(key, _NEMO_FRAMING.get(key)) for key in (*FRAMING_KEYS, "max_seq_length")
        },
        "decoder_seq_length": theirs.get("decoder_seq_length"),
    }
    for template in model["task_templates"] if data.get("ul2_prompt_token") else ():
        template["prompt_template"] = data["ul2_prompt_token"] + template["prompt_template"]
    use_nemos_template_defaults(model)
    model = stored_usage(source.find(USAGE)) or model
    model["language_model_path"] = _nemo_backbone(source)
    config = _config(Path(source.name), model, overrides, task)

    prompts, stored = [{EMBEDDINGS: table.numpy()} for table in tables.values()], None
    if encoder is not None and encoder.weights:
        whole = Sharding(tensor=1, pipeline=1, split_dims={})
        weights = Shards(whole, [{name: x.numpy() for name, x in encoder.weights.items()}])
        stored = StoredEncoder(encoder.settings, weights)
        prompts = [prompt | {"inputs": encoder.inputs.numpy()} for prompt in prompts]
    style = "prompt-tuning" if encoder is None and "peft" not in theirs else "p-tuning"
    # Only T5's configs have these keys.
    for_t5 = (
        True
        if {"add_sentinel_to_input", "ul2_prompt_token"} & {k for k, x in data.items() if x}
        else None
    )
    return _archive(config, prompts, f"{style} (from NeMo)", for_t5, stored)


def _nemo_backbone(source: NemoArchive) -> str:
    """Where the config says, or else beside the prompts. Before 1.9 they were in the backbone."""
    keys = ("language_model_path", "pretrained_language_model_path", "restore_from_path")
    cited = next((str(source.config[key]) for key in keys if source.config.get(key)), source.name)
    beside = Path(source.name).parent / Path(cited).name
    return str(beside) if beside.exists() and not Path(cited).exists() else cited


def _plain_template(name: str, length: Any) -> dict[str, Any]:
    return {
        "taskname": name,
        "prompt_template": f"{FIRST_MARKER}{{input}} {{output}}",
        "total_virtual_tokens": length,
        "answer_field": "output",
        "answer_only_loss": True,
    }


def _config(
    path: Path, model: dict[str, Any], overrides: Sequence[str], task: str | None
) -> Config:
    if task is not None:
        if len(model["task_templates"]) > 1:
            raise UserError(f"{path} has several tasks, and all are imported. Leave --task out.")
        model["task_templates"][0]["taskname"] = task
    config = load_settings(Config, {"model": model}, overrides, origin=str(path))
    name = config.model.language_model_path
    if name.endswith(".nemo") and not Path(name).expanduser().exists():
        raise UserError(f"{path} was tuned on {name}, which is not there. Give it with --backbone.")
    return config


def _archive(
    config: Config,
    prompts: Sequence[Prompt],
    method: str,
    for_t5: bool | None,
    encoder: StoredEncoder | None = None,
) -> Archive:
    model = config.model
    pretrained = open_pretrained(model.language_model_path, model.language_model_revision)
    folder = pretrained.folder
    architecture, tokenizer = describe(pretrained), load_tokenizer(model.tokenizer, pretrained)
    if for_t5 not in (None, architecture.has_encoder) or not architecture.generates:
        kind = "T5" if for_t5 else "a decoder"
        raise folder.error(f"the prompt is for {kind}. Give its own backbone with --backbone")
    if not architecture.has_encoder:
        model.decoder_seq_length = None
        model.data.add_sentinel_to_input = model.data.decoder_starts_with_pad = None
    settle_row_format(model, pretrained, architecture, tokenizer)
    if len(model.task_templates) != len(prompts):
        raise UserError(f"model.task_templates should have {len(prompts)}, one for each prompt.")
    tasks = {}
    for template, prompt in zip(model.task_templates, prompts, strict=True):
        check_fits(template.taskname, prompt, architecture)
        _check_values(template.taskname, template.total_virtual_tokens, prompt)
        tasks[template.taskname] = StoredTask(
            template, TaskRecord(method=method, step=0), prompt, encoder
        )
    backbone = record_backbone(folder, architecture, fingerprint=None)
    imported = Archive(config, backbone, tokenizer.spec.definition, tokenizer.special, tasks)
    return replace(imported, config=imported.current_config())


def _check_values(task: str, length: int, prompt: Mapping[str, Any]) -> None:
    for array in virtual_parts(dict(prompt)).values():
        if len(array) != length:
            raise UserError(
                f"The prompt of {task!r} has {len(array)} virtual tokens, and its template "
                f"{length}. Set its total_virtual_tokens to {len(array)}."
            )
        if not np.isfinite(array).all():
            raise UserError(f"The prompt of {task!r} is not finite: its run had diverged.")
