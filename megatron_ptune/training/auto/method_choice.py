"""What trains in a run without a config: the method that is named, or the best for its task."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ptune.utils.errors import UserError, suggest

_STYLES = {
    "prompt": "prompt-tuning",
    "prefix": "deep-prompt-tuning",
    "lora": "no-prompts",
    "prefix+lora": "deep-prompt-tuning",
}
_OF_A_PROMPT = re.compile(
    r"\+*model\.(virtual_prompt_style|prompt_tuning|optim\.(name|lr|momentum)"
    r"|task_templates\W\d+\W+(total_virtual_tokens|virtual_token_splits|visible_beyond_window))\b"
    r"|.*<\|VIRTUAL_PROMPT_"
)


def default_method(
    overrides: Sequence[str], begun: Mapping[str, Any], *, has_teacher: bool
) -> dict[str, Any]:
    """Returns the keys of `model` that choose the method, which the overrides may still change.

    A run keeps the method that it has `begun` with, in that section `model`. On rows with
    answers, no prompt comes within a point of an adapter, or 1% of its loss. But a setting that is
    meant for a prompt would be wrong for an adapter, and a prefix starts from a teacher's text.
    """
    if style := begun.get("virtual_prompt_style"):
        return {"virtual_prompt_style": style} | ({"lora": {}} if begun.get("lora") else {})
    if not (has_teacher or any(map(_OF_A_PROMPT.match, overrides))):
        return {"virtual_prompt_style": _STYLES["lora"], "lora": {}}
    return {"virtual_prompt_style": _STYLES["prefix"]}


def method_overrides(method: Any) -> list[str]:
    """Returns the overrides that choose a method. None chooses nothing."""
    if method is None:
        return []
    if method not in list(_STYLES):
        hint = suggest(str(method), _STYLES)
        raise UserError(f"--method (in Python, method=): there is no {method!r}. {hint}")
    lora = "{}" if "lora" in method else "null"
    return [f"model.virtual_prompt_style={_STYLES[method]}", f"model.lora={lora}"]
