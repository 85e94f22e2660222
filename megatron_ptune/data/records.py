"""A row as its file has it, and what can be wrong with one."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from megatron_ptune.specs.external import Attachment, BadAttachmentError
from megatron_ptune.speech import attachment_finder
from megatron_ptune.utils.errors import UserError, counted, suggest
from megatron_ptune.utils.text_files import is_valid_unicode

_ATTACHMENT_TYPE = "SPEECH"
_PROBLEMS_SHOWN = 5

Fields = dict[str, Any]

_SEPARATORS = re.compile(r"[\s_\-\u200b\ufeff]")


class BadRowError(Exception):
    """What is wrong with one row, and the fix. Whoever catches it knows which row."""


class TooLongError(BadRowError):
    """A row that does not fit, even when cut."""


class Number(str):
    """A number as it was typed: 1.50 is not 1.5."""

    __slots__ = ()


class Repeated(list[Any]):
    """The different values of a field that a row gives more than once."""


@dataclass(frozen=True, slots=True)
class Record:
    origin: str
    """Where the user can find it: `training.jsonl, line 7`."""
    fields: Mapping[str, Any]
    find_attachment: Callable[[str], Attachment] | None = None
    """By default, a path from the working directory."""

    def has(self, name: str) -> bool:
        values = (self.fields[key] for key in self._keys_for(name))
        return any(x != "" if isinstance(x, str) else x is not None for x in values)

    def text(self, name: str) -> str:
        return _as_text(name, self._value(name))

    def texts(self, name: str) -> list[str]:
        value = _as_list(self._value(name))
        return [_as_text(name, item) for item in (value if isinstance(value, list) else [value])]

    def words(self, name: str) -> list[str]:
        if isinstance(_as_list(self._value(name)), list):
            return self.texts(name)
        return self.text(name).split()

    def is_attachment(self, name: str) -> bool:
        kinds = (self.fields[key] for key in self._keys_for(f"{name}_type"))
        return any(str(kind).strip().upper() == _ATTACHMENT_TYPE for kind in kinds)

    def attachment(self, name: str) -> Attachment:
        try:
            return (self.find_attachment or attachment_finder())(self.text(name).strip())
        except BadAttachmentError as problem:
            raise BadRowError(f"the recording {problem}") from None

    def _value(self, name: str) -> Any:
        keys = self._keys_for(name)
        if not keys:
            hint = suggest(name, self.fields) if self.fields else "The row is empty."
            raise BadRowError(f"has no field {name!r}. {hint}")
        value = self.fields[keys[0]]
        if len(keys) > 1 or isinstance(value, Repeated):
            raise BadRowError(f"has the field {name!r} more than once. Rename all but one.")
        return value

    def _keys_for(self, name: str) -> list[str]:
        if name in self.fields:
            return [name]
        return [key for key in self.fields if plain_name(str(key)) == plain_name(name)]


def attachment_types(names: Iterable[str]) -> Fields:
    """The fields that mark these ones as naming a file, and not holding text."""
    return {f"{name}_type": _ATTACHMENT_TYPE for name in names}


def _as_list(value: Any) -> Any:
    """A table has no lists, so its writer spells them out, in JSON or as Python does."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value), list):
                    return parsed
    return value


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        kind = "null" if value is None else f"a {type(value).__name__}"
        raise BadRowError(f"the field {name!r} is {kind}. Give it as text.")
    if not is_valid_unicode(str(value)):
        raise BadRowError(f"the field {name!r} is not valid Unicode. Save the file as UTF-8.")
    return str(value)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Task name` and `task_name` both mean `taskname`."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


def as_fields(pairs: Collection[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        values: dict[str, Repeated] = {name: Repeated() for name in fields}
        for name, value in pairs:
            values[name].append(value)
        for name, given in values.items():
            if given.count(given[0]) < len(given):
                fields[name] = given
    return fields


def to_json(value: Any) -> str:
    """With numbers as they were typed."""
    if isinstance(value, Number):
        return value
    if isinstance(value, Mapping):
        members = (f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


def task_of(
    record: Record, names: Collection[str], given: str | None, wanted: Collection[str] = ()
) -> str:
    """The task that a record names; or else the one given for its file, or the only one wanted."""
    if not record.has("taskname"):
        candidates = wanted or names
        if given is None and len(candidates) > 1:
            raise BadRowError(
                "has no taskname, and there are several tasks. "
                f"Name one of: {', '.join(candidates)}. At inference, --task or task= does so."
            )
        return given or next(iter(candidates))
    task = record.text("taskname")
    task = task if task in names else task.strip()
    if given is not None and task != given:
        raise BadRowError(f"has the taskname {task!r}, but is given as {given!r}. Make them agree.")
    if task not in names:
        raise BadRowError(f"the task {task!r} has no template. {suggest(task, names)}")
    return task


class Problems:
    """Gathers bad rows, so that one message can show the first few and count the rest."""

    def __init__(self) -> None:
        self.shown: list[str] = []
        self.count = 0

    def add(self, origin: str, problem: BadRowError) -> None:
        self.extend([f"{origin}: {problem}"], 1)

    def extend(self, first: Iterable[str], count: int) -> None:
        self.shown = [*self.shown, *first][:_PROBLEMS_SHOWN]
        self.count += count

    def __str__(self) -> str:
        lines = list(self.shown)
        if self.count > len(lines):
            lines.append(f"... and {counted(self.count - len(lines), 'more bad row')}.")
        return "\n".join(lines)

    def raise_if_any(self) -> None:
        if self.count:
            raise UserError(str(self))
