"""`${...}`: where it is text, and resolving it where it is not."""

import re
from collections import UserString
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megatron_ptune.config.task import is_template_key

# Like templates, these hold the user's words, in which `${price}` is a dollar sign and a field.
_VERBATIM_KEYS = frozenset({"new_prompt_init_text", "choices", "end_strings", "answer_pattern"})


class _Text(UserString):
    """Text that OmegaConf passes on unread, since it is no `str`."""


def as_literal(settings: Any) -> Any:
    """Returns settings whose `${...}` and `???` are plain text to `load_settings`."""
    return _map_texts(settings, "", lambda text, _: _as_text(text))


def escaped(value: Any, key: str = "") -> Any:
    """Returns a copy to write as YAML, which is then read back with nothing interpolated."""

    def escape(text: str, key: str) -> str:
        return text if _is_verbatim(key) else re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)

    return _map_texts(value, key, escape)


def for_omegaconf(value: Any, key: str = "") -> Any:
    """Returns a copy in plain types, in which OmegaConf leaves the user's own words unread."""

    def prepare(text: str, key: str) -> str | _Text:
        return _Text(text) if "${" in text and _is_verbatim(key) else text

    return _map_texts(value, key, prepare)


def resolve(tree: DictConfig) -> Any:
    """Returns the settings with each `${...}` resolved."""
    return _plain(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, _Text) else value


def _as_text(text: str) -> str | _Text:
    return _Text(text) if "${" in text or "???" in text else text


def _is_verbatim(key: str) -> bool:
    return any(name in _VERBATIM_KEYS or is_template_key(name) for name in key.split("."))


def _map_texts(value: Any, key: str, change: Callable[[str, str], Any]) -> Any:
    """A copy in plain types. `change` is given each text, and the key that it stands under."""
    if isinstance(value, Mapping):
        return {name: _map_texts(item, str(name), change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, key, change) for item in value]
    return value if isinstance(value, int | float | _Text | None) else change(str(value), key)
