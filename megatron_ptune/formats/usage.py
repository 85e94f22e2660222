"""`ptune.json`, which goes with every export: how to build an input, and when to stop."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from megatron_ptune.config.limits import read_json_settings
from megatron_ptune.config.specs.task_spec import RowFormat, TaskSpec
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.data.boundary_tokens import boundary_tokens
from megatron_ptune.formats.format import Export
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.errors import UserError

USAGE = "ptune.json"


def shared_row_format(specs: Sequence[TaskSpec], fix: str = "Choose one with --task") -> RowFormat:
    """Returns the one row format that other tools have for all of a file's tasks."""
    longest = max(spec.row_format.max_seq_length for spec in specs)
    formats = [replace(spec.row_format, max_seq_length=longest) for spec in specs]
    # Behind a marker that leads its template, both ways give the same tokens.
    splits = {
        spec.row_format.split_at_markers
        for spec in specs
        if spec.template.is_chat or not spec.template.starts_with_its_only_marker
    }
    split = max(splits, default=formats[0].split_at_markers)
    first, *others = (replace(x, split_at_markers=split) for x in formats)
    if len(splits) > 1 or any(other != first for other in others):
        names = ", ".join(spec.name for spec in specs)
        raise UserError(
            f"The tasks {names} differ in their special tokens or tokenization_version, which "
            f"one export cannot say. {fix}."
        )
    return first


def describe_usage(export: Export) -> bytes:
    """Returns an export's ptune.json."""
    return json_file(usage_of(export))


def json_file(content: Any) -> bytes:
    """Returns the bytes of an indented JSON file."""
    return json.dumps(content, indent=1).encode() + b"\n"


def usage_of(export: Export) -> dict[str, Any]:
    """Returns the content of an export's ptune.json, for a format to add to."""
    tokenizer, architecture = export.tokenizer, export.backbone.architecture
    specs = [task.spec for task in export.tasks]
    row_format = shared_row_format(specs)
    boundaries = boundary_tokens(row_format, tokenizer, architecture)
    encoders = [row_encoder_for(spec, tokenizer, architecture) for spec in specs]
    end_tokens = sorted(export.backbone.end_tokens.union(*(x.end_tokens for x in encoders)))
    end_strings = [text for spec in specs for text in spec.decoding.end_strings]
    return {
        "backbone": export.backbone.folder.name,
        "weights": asdict(export.weight_format),
        "tasks": [{k: x for k, x in spec.settings().items() if x is not None} for spec in specs],
        "lengths": [spec.virtual_tokens for spec in specs],
        "data": row_format.settings(),
        "input_opening_ids": boundaries.opening,
        "input_closing_ids": boundaries.encoder_closing,
        "decoder_opening_ids": boundaries.decoder_opening,
        "stop_token_ids": end_tokens,
        "stop_tokens": [tokenizer.spell([id_]) for id_ in end_tokens],
        "stop_strings": list(dict.fromkeys(end_strings)),
    }


def stored_usage(path: Path | None) -> dict[str, Any] | None:
    """Returns the settings of `model` in a ptune.json, or None if there is no such file."""
    if path is None or not path.is_file():
        return None
    usage = read_json_settings(path)
    if not isinstance(usage.get("tasks"), list):
        raise UserError(f"{path} has no tasks. Export the prompt again, or delete this file.")
    inference = {"end_strings": usage.get("stop_strings")}
    settings = {"task_templates": usage["tasks"], "data": usage.get("data"), "inference": inference}
    weights = usage.get("weights") or {}
    if not isinstance(weights, dict):
        raise UserError(f"{path}: its weights are no mapping. Export the prompt again.")
    return settings | {key.name: weights.get(key.name) for key in fields(WeightFormat)}
