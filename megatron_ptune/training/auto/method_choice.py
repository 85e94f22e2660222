"""What trains in a run without a config: the method that is named, or the best for its task."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import load_settings
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.utils.errors import UserError, suggest

_STYLES = {
    "prompt": "prompt-tuning",
    "prefix": "deep-prompt-tuning",
    "lora": "no-prompts",
    "prefix+lora": "deep-prompt-tuning",
}
_ABOUT_VIRTUAL_TOKENS = re.compile(
    r"total_virtual_tokens|virtual_token_splits|visible_beyond_window|<\|VIRTUAL_PROMPT_"
)


def default_method(
    general: Sequence[str], of_the_task: Sequence[str], resumed: Path | None
) -> dict[str, Any]:
    """Returns the keys of `model` that choose the method, which the overrides may still change.

    A run that is `resumed` keeps its own. No prompt comes within a point of an adapter, or 1% of
    its loss. But a setting that is meant for a prompt would be wrong for an adapter.
    """
    begun = {} if resumed is None else RunFolder(resumed).checkpoints.newest_config()
    if model := begun.get("model"):
        style = {"virtual_prompt_style": model["virtual_prompt_style"]}
        return style | ({"lora": {}} if model.get("lora") else {})
    adapter = {"virtual_prompt_style": _STYLES["lora"], "lora": {}}
    given, overlaid = (load_settings(Config, {"model": x}, general).model for x in ({}, adapter))
    names_a_prompt = (
        overlaid.lora is None
        or bool({"virtual_prompt_style", "prompt_tuning"} & given.model_fields_set)
        or any(map(_ABOUT_VIRTUAL_TOKENS.search, of_the_task))
    )
    names_an_adapter = given.lora is not None or given.optim.adapter_lr is not None
    suits_a_prompt = given.restore_path or given.optim.changed("name", "lr", "momentum")
    if names_a_prompt or (suits_a_prompt and not names_an_adapter):
        return {"virtual_prompt_style": _STYLES["prefix"]}
    return adapter


def method_overrides(method: Any) -> list[str]:
    """Returns the overrides that choose a method. None chooses nothing."""
    if method is None:
        return []
    if method not in list(_STYLES):
        hint = suggest(str(method), _STYLES)
        raise UserError(f"--method (in Python, method=): there is no {method!r}. {hint}")
    lora = "{}" if "lora" in method else "null"
    return [f"model.virtual_prompt_style={_STYLES[method]}", f"model.lora={lora}"]
