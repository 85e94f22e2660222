"""The grammar of `prompt_template`: text, `{field}` and `<|VIRTUAL_PROMPT_i|>`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Field:
    name: str


@dataclass(frozen=True)
class Marker:
    index: int


@dataclass(frozen=True)
class Edge:
    """Where a chat's turn starts or ends, and whether the white space just inside is dropped."""

    opens: bool
    strips: bool


Part = Text | Field | Marker | Edge

STRIP_METHODS = {
    "": (False, False),
    "lstrip": (True, False),
    "rstrip": (False, True),
    "strip": (True, True),
}

_SYNTAX = re.compile(
    r"<\|VIRTUAL_PROMPT_(?P<marker>[0-9]+)\|>"
    r"|(?P<escaped>\{\{|\}\})"
    r"|\{ *(?P<field>\w(?:[\w ./-]*\w)?) *\}"
    r"|(?P<brace>[{}])"
    r"|(?P<misspelt>(?i:<\|? ?virtual[_ ]prompt)[^>]*>?)"
)


def parse_template(template: str) -> list[Part]:
    """Split a template into its parts. Raises ValueError."""
    parts: list[Part] = []
    end = 0
    for match in _SYNTAX.finditer(template):
        _add_text(parts, template[end : match.start()])
        end = match.end()
        if match["marker"]:
            parts.append(Marker(int(match["marker"])))
        elif match["field"]:
            parts.append(Field(match["field"]))
        elif match["escaped"]:
            _add_text(parts, match[0][0])
        elif match["brace"]:
            raise ValueError(
                f"the {match[0]!r} at character {match.start() + 1} is not part of a {{field}}. "
                f"For a literal brace, write {match[0] * 2}"
            )
        else:
            raise ValueError(f"{match[0]!r} is not a marker. Write it as <|VIRTUAL_PROMPT_0|>")
    _add_text(parts, template[end:])
    return parts


def fill_slots(chat_format: str, slots: Mapping[str, list[Part]]) -> list[Part]:
    """A chat format's fields are slots for other templates: `{user}`, or `{user.strip}`."""
    parts: list[Part] = []
    for part in parse_template(chat_format):
        if not isinstance(part, Field):
            parts.append(part)
            continue
        name, _, method = part.name.partition(".")
        if name not in slots or method not in STRIP_METHODS:
            raise ValueError(f"{{{part.name}}} is none of: {', '.join(slots)}")
        start, end = STRIP_METHODS[method]
        parts += [Edge(True, start), *slots[name], Edge(False, end)] if method else slots[name]
    return parts


def escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _add_text(parts: list[Part], text: str) -> None:
    if parts and isinstance(parts[-1], Text):
        parts[-1] = Text(parts[-1].text + text)
    elif text:
        parts.append(Text(text))
