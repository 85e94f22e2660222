"""What trains, under the short names of `--method`."""

from typing import Any

from megatron_ptune.utils.errors import UserError, suggest

_STYLES = {
    "prompt": "prompt-tuning",
    "prefix": "deep-prompt-tuning",
    "lora": "no-prompts",
    "prefix+lora": "deep-prompt-tuning",
}


def method_overrides(method: Any) -> list[str]:
    """Returns the overrides that choose a method. None chooses nothing."""
    if method is None:
        return []
    if method not in list(_STYLES):
        hint = suggest(str(method), _STYLES)
        raise UserError(f"--method (in Python, method=): there is no {method!r}. {hint}")
    lora = "{}" if "lora" in method else "null"
    return [f"model.virtual_prompt_style={_STYLES[method]}", f"model.lora={lora}"]
