"""`ptune.json`, which goes with every export: how to build an input, and when to stop."""

import json
from pathlib import Path
from typing import Any

from megatron_ptune.config.data_section import FRAMING_KEYS
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.framing import Framing
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

USAGE = "ptune.json"

_ONLY_FOR_TRAINING = {"train_ds", "validation_ds", "test_ds", "init_from_task"}


def describe_usage(
    model: ModelConfig,
    tasks: list[TaskConfig],
    framing: Framing,
    tokenizer: Tokenizer,
    end_tokens: frozenset[int],
) -> bytes:
    usage = {
        "backbone": model.language_model_path,
        "tasks": [task.model_dump(exclude=_ONLY_FOR_TRAINING, exclude_none=True) for task in tasks],
        "lengths": [task.total_virtual_tokens for task in tasks],
        "data": model.data.model_dump(include={*FRAMING_KEYS, "max_seq_length"}),
        "input_opening_ids": framing.opening,
        "input_closing_ids": framing.source_closing,
        "decoder_opening_ids": framing.decoder_opening,
        "stop_token_ids": sorted(end_tokens),
        "stop_tokens": [tokenizer.spell([id_]) for id_ in sorted(end_tokens)],
        "stop_strings": model.inference.end_strings,
    }
    return json.dumps(usage, indent=1).encode() + b"\n"


def stored_usage(path: Path | None) -> dict[str, Any] | None:
    """The settings of `model` that an export of ours came with."""
    if path is None or not path.is_file():
        return None
    usage = read_json_object(path)
    if not isinstance(usage.get("tasks"), list):
        raise UserError(f"{path} has no tasks. Export the prompt again, or delete this file.")
    inference = {"end_strings": usage.get("stop_strings")}
    return {"task_templates": usage["tasks"], "data": usage.get("data"), "inference": inference}
