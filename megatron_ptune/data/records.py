"""A row as its file has it, and what can be wrong with one."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from megatron_ptune.config.specs.external import Attachment, BadAttachmentError
from megatron_ptune.data.nested_cells import ArrowFields, unfolded, without_null_members
from megatron_ptune.data.speech import attachment_finder
from megatron_ptune.utils.errors import UserError, counted, suggest
from megatron_ptune.utils.nested import flattened
from megatron_ptune.utils.text_files import is_valid_unicode

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_ATTACHMENT_TYPE = "SPEECH"
_PROBLEMS_SHOWN = 5

Fields = dict[str, Any]

_INDEX = re.compile(r"-?[0-9]{1,9}")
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
    """A row's fields as its file has them, and where it is from."""

    origin: str
    """Where the user can find it: `training.jsonl, line 7`."""
    fields: Mapping[str, Any]
    find_attachment: Callable[[str], Attachment] | None = None
    """By default, a path from the working directory."""

    def has(self, name: str) -> bool:
        values = _values_at(self.fields, name)
        return any(x != "" if isinstance(x, str) else x is not None for x in values)

    def text(self, name: str) -> str:
        return as_text(name, self.value(name))

    def texts(self, name: str) -> list[str]:
        value = unfolded(self.value(name), list)
        return [as_text(name, item) for item in (value if isinstance(value, list) else [value])]

    def words(self, name: str) -> list[str]:
        if isinstance(unfolded(self.value(name), list), list):
            return self.texts(name)
        return self.text(name).split()

    def is_attachment(self, name: str) -> bool:
        kinds = _values_at(self.fields, f"{name}_type")
        return bool(kinds) and any(str(kind).strip().upper() == _ATTACHMENT_TYPE for kind in kinds)

    def attachment(self, name: str) -> Attachment:
        try:
            return (self.find_attachment or attachment_finder())(self.text(name).strip())
        except BadAttachmentError as problem:
            raise BadRowError(f"the recording {problem}") from None

    def value(self, name: str) -> Any:
        """Returns a field's value. `name` may be a path, as `answers.text.0` is."""
        if type(text := self.fields.get(name)) is str:  # as nearly all are
            return text
        values = _values_at(self.fields, name)
        if not values:
            hint = suggest(name, flattened(self.fields)) if self.fields else "The row is empty."
            raise BadRowError(f"has no field {name!r}. {hint}")
        if len(values) > 1 or isinstance(values[0], Repeated):
            raise BadRowError(f"has the field {name!r} more than once. Rename all but one.")
        is_padded = isinstance(self.fields, ArrowFields)
        return without_null_members(values[0]) if is_padded else values[0]


def _values_at(container: Any, path: str) -> list[Any]:
    """A key may have dots of its own, so the longest that fits is taken."""
    if type(container) is dict and "." not in path:  # as nearly all are
        return _values_named(container, path)
    if isinstance(container, Repeated):
        return [container]
    if not isinstance(container, Mapping):
        container = unfolded(container)
    if isinstance(container, list):
        index, _, rest = path.partition(".")
        if not (_INDEX.fullmatch(index) and -len(container) <= int(index) < len(container)):
            return []
        return _values_at(container[int(index)], rest) if rest else [container[int(index)]]
    if not isinstance(container, Mapping):
        return []
    key = path
    while not (values := _values_named(container, key)) and "." in key:
        key = key.rpartition(".")[0]
    if key == path:
        return values
    return [found for value in values for found in _values_at(value, path[len(key) + 1 :])]


def _values_named(fields: Mapping[str, Any], name: str) -> list[Any]:
    if name in fields:
        return [fields[name]]
    return list(map(fields.__getitem__, _keys_named(tuple(fields), name)))


@lru_cache(maxsize=1024)
def _keys_named(keys: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(key for key in keys if plain_name(str(key)) == plain_name(name))


def attachment_types(names: Iterable[str]) -> Fields:
    """Returns the fields that mark the named ones as naming a file, and not holding text."""
    return {f"{name}_type": _ATTACHMENT_TYPE for name in names}


def as_text(name: str, value: Any) -> str:
    """Returns a field's value as text. Raises BadRowError if it has no such form."""
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        kind = "null" if value is None else f"a {type(value).__name__}"
        fix = "Give it as text"
        if isinstance(value, list | dict) and value:
            first = next(iter(value)) if isinstance(value, dict) else 0
            fix += f", or name a part of it, as in {name}.{first}"
        raise BadRowError(f"the field {name!r} is {kind}. {fix}.")
    if not is_valid_unicode(str(value)):
        raise BadRowError(
            f"the field {name!r} is not valid Unicode. Type it again in UTF-8; or if the whole "
            "file is in another encoding, set model.data.encoding."
        )
    return str(value)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Returns a name without case or separators: `Task name` and `task_name` are `taskname`."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


def as_fields(pairs: Collection[tuple[str, Any]]) -> Fields:
    """Returns named values as fields. A name with several different values gets `Repeated`."""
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
    """Returns a value as JSON, with its numbers as they were typed."""
    if isinstance(value, Number):
        return value
    if _holds_only_floats(value):  # as probabilities and embeddings do, which one call can write
        return _ENCODER.encode(value)
    if isinstance(value, Mapping):
        members = (f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    return _ENCODER.encode(value)


def _holds_only_floats(value: Any) -> bool:
    if type(value) is dict:
        return set(map(type, value)) == {str} and set(map(type, value.values())) == {float}
    return type(value) is list and set(map(type, value)) == {float}


def task_of(
    record: Record, names: Mapping[str, str | None], given: str | None, wanted: Collection[str] = ()
) -> str:
    """Returns the task that a record names, or else its file's, or the only one wanted.

    `names` has every task, with its `former_name`.
    """
    if not record.has("taskname"):
        candidates = wanted or names
        if given is None and len(candidates) > 1:
            raise BadRowError(
                f"has no taskname, and there are several tasks. {_choose(candidates)}"
            )
        return given or next(iter(candidates))
    task = record.text("taskname")
    task = task if task in names else task.strip()
    renamed = [name for name, former in names.items() if former == task]
    if given in renamed or (given is None and renamed and task not in names):
        if given is None and len(renamed) > 1:
            raise BadRowError(
                f"is for {task!r}, which several tasks were called. {_choose(renamed)}"
            )
        return given or renamed[0]
    if given is not None and task != given:
        raise BadRowError(f"has the taskname {task!r}, but is given as {given!r}. Make them agree.")
    if task not in names:
        raise BadRowError(f"the task {task!r} has no template. {suggest(task, names)}")
    return task


def _choose(tasks: Iterable[str]) -> str:
    return f"Name one of: {', '.join(tasks)}. At inference, --task or task= does so."


class Problems:
    """The bad rows of some files, so that one message can show the first few and count the rest."""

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
