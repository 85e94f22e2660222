"""How large a config may be, ours or another tool's. docs/configuration.md states the limits.

OmegaConf limits aliases only from 2.4, and only in YAML that it reads itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import TextFile, read_json_object

MAX_BYTES = 4_000_000
_MAX_VALUES = 100_000
_MAX_DEPTH = 32

_SHRINK = "Make it smaller: see Limits in docs/configuration.md."
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Budget:
    """A count of values and their text, which refuses the first that goes over a limit."""

    subject: str
    values: int = field(default=0, init=False)
    characters: int = field(default=0, init=False)

    def add(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > _MAX_DEPTH:
            raise self.refusal(f"is nested more than {_MAX_DEPTH} deep, or contains itself")
        if self.values > _MAX_VALUES:
            raise self.refusal(f"comes to more than {_MAX_VALUES:,} values")
        if self.characters > MAX_BYTES:
            raise self.refusal(f"comes to more than {MAX_BYTES:,} characters")

    def add_tree(self, value: Any, depth: int = 0) -> None:
        """Count nested values. What occurs twice counts twice, since it will be copied."""
        self.add(1, len(value) if isinstance(value, str | bytes) else 0, depth)
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.add_tree(key, depth + 1)
                self.add_tree(item, depth + 1)
        elif isinstance(value, list | tuple | set):
            for item in value:
                self.add_tree(item, depth + 1)

    def refusal(self, fault: str) -> UserError:
        return UserError(f"{self.subject} {fault}. {_SHRINK}")


def load_yaml(text: str, origin: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Returns the content of YAML text that is within the limits. Raises YAMLError too.

    The text is counted first, since loading recurses and expands `<<`.
    """
    Budget(origin).add(0, len(text), 0)
    try:
        _count_events(text, origin, _FAST_LOADER)
        node = yaml.compose(text, _FAST_LOADER)
    except (yaml.YAMLError, UnicodeError):  # the slow one takes more, and explains better
        _count_events(text, origin, yaml.SafeLoader)
        node = yaml.compose(text, yaml.SafeLoader)
    return None if node is None else loader("").construct_document(node)


def read_json_settings(path: Path) -> dict[str, Any]:
    """Returns the settings in another tool's JSON file, if they are within the limits."""
    settings = read_json_object(path, MAX_BYTES)
    Budget(str(path)).add_tree(settings)
    return settings


def read_yaml_settings(path: Path, origin: str | None = None) -> dict[str, Any]:
    """Returns the settings in another tool's YAML file, if they are within the limits."""
    origin = origin or str(path)
    with TextFile(path, max_bytes=MAX_BYTES) as file:
        text = file.read()
    try:
        settings = load_yaml(text, origin)
    except (yaml.YAMLError, RecursionError, ValueError):
        settings = None
    Budget(origin).add_tree(settings)  # aliases may nest it deeper than it is written
    if not isinstance(settings, dict):
        raise UserError(f"{origin} is damaged. Copy it again.")
    return settings


def _count_events(text: str, origin: str, loader: Any) -> None:
    budget = Budget(origin)
    unfinished: list[tuple[str | None, int, int]] = []  # an anchor, and the counts before it
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, loader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        budget.subject = f"{origin}, line {line}: the YAML"
        if isinstance(event, yaml.AliasEvent):
            budget.subject += ", with its aliases written out,"
            if any(event.anchor == anchor for anchor, _, _ in unfinished):
                raise budget.refusal("contains itself")
            budget.add(*anchored.get(event.anchor, (1, 0)), len(unfinished))
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            budget.add(1, len(event.value), len(unfinished))
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, budget.values, budget.characters))
            budget.add(1, 0, len(unfinished) - 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = unfinished.pop()
            anchored[anchor] = budget.values - values, budget.characters - characters
