"""From JSON Lines files to records, with every bad line accounted for."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_ptune.errors import UserError, counted, suggest
from megatron_ptune.textfiles import is_valid_unicode, open_text

_PROBLEMS_SHOWN = 5


class BadRowError(Exception):
    """What is wrong with one row, and the fix. Whoever catches it knows which row."""


class TooLongError(BadRowError):
    """A row that does not fit, even when cut."""


@dataclass(frozen=True, slots=True)
class Record:
    origin: str
    """Where the user can find it: `training.jsonl, line 7`."""
    fields: Mapping[str, Any]
    line: str = ""

    def text(self, name: str) -> str:
        if name not in self.fields:
            hint = suggest(name, self.fields) if self.fields else "The row is empty."
            raise BadRowError(f"has no field {name!r}. {hint}")
        value = self.fields[name]
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, str | int | float):
            kind = "null" if value is None else f"a {type(value).__name__}"
            raise BadRowError(f"the field {name!r} is {kind}. Give it as text.")
        if not is_valid_unicode(str(value)):
            raise BadRowError(f"the field {name!r} is not valid Unicode. Save the file as UTF-8.")
        return str(value)


class Problems:
    """Gathers bad rows, so that one message can show the first few and count the rest."""

    def __init__(self) -> None:
        self._shown: list[str] = []
        self.count = 0

    def add(self, origin: str, problem: BadRowError) -> None:
        self.count += 1
        if len(self._shown) < _PROBLEMS_SHOWN:
            self._shown.append(f"{origin}: {problem}")

    def raise_if_any(self) -> None:
        if rest := self.count - len(self._shown):
            raise UserError("\n".join([*self._shown, f"... and {counted(rest, 'more bad row')}."]))
        if self._shown:
            raise UserError("\n".join(self._shown))


def read_records(path: str, problems: Problems) -> Iterator[Record]:
    with open_text(path) as file:
        try:
            for number, line in enumerate(file, 1):
                if line.strip():
                    origin = f"{path}, line {number}"
                    try:
                        yield Record(origin, parse_line(line), line)
                    except BadRowError as problem:
                        problems.add(origin, problem)
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is damaged ({error.reason}). Save it as UTF-8.") from None


def parse_line(line: str) -> dict[str, Any]:
    if "\0" in line:
        raise BadRowError("is not UTF-8 text. Save the file as JSON Lines in UTF-8.")
    try:
        # Numbers stay as they were typed: 1.50 is not 1.5.
        fields = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise BadRowError(
            f"is not JSON ({error.msg}, column {error.colno}). Write one object on each line."
        ) from None
    except RecursionError:
        raise BadRowError("is nested too deeply. Give each field as text.") from None
    if not isinstance(fields, dict):
        raise BadRowError('is not a JSON object. Write one on each line, as {"text": "..."}.')
    return fields
