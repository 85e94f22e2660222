"""The grammar of `prompt_template`: text, `{field}` and `<|VIRTUAL_PROMPT_i|>`."""

import re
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


Part = Text | Field | Marker

_SYNTAX = re.compile(
    r"<\|VIRTUAL_PROMPT_(?P<marker>[0-9]+)\|>"
    r"|(?P<escaped>\{\{|\}\})"
    r"|\{ *(?P<field>\w(?:[\w ./-]*\w)?) *\}"
    r"|(?P<brace>[{}])"
    r"|(?P<misspelt>(?i:<\|? ?virtual[_ ]prompt)[^>]*>?)"
)


def parse_template(template: str) -> list[Part]:
    """Split a template into its parts, without its outer spaces. Raises ValueError."""
    template = template.strip(" ")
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

    markers = sorted(part.index for part in parts if isinstance(part, Marker))
    if markers != list(range(len(markers))):
        raise ValueError(f"the markers are numbered {markers}. Number them from 0, each once")
    return parts


def _add_text(parts: list[Part], text: str) -> None:
    if parts and isinstance(parts[-1], Text):
        parts[-1] = Text(parts[-1].text + text)
    elif text:
        parts.append(Text(text))
