"""What the fields of a file's rows hold, from one pass over them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_ptune.data.conversations import is_turn_list
from megatron_ptune.data.records import Record, unfolded

Kind = Literal["text", "list", "object", "turns"]

MOST_LABELS = 200
_ROWS_KEPT = 200
_MOST_ITEMS = 12


@dataclass
class Column:
    """A field, or a part of one."""

    filled: int = 0
    characters: int = 0
    kinds: Counter[Kind] = field(default_factory=Counter)
    values: set[str] = field(default_factory=set)
    """Its different texts, until they are too many for labels."""

    @property
    def kind(self) -> Kind:
        """A text may happen to be in brackets, so the commonest counts."""
        return self.kinds.most_common(1)[0][0]

    @property
    def has_labels(self) -> bool:
        return self.kind == "text" and 1 < len(self.values) <= min(MOST_LABELS, self.filled // 2)


@dataclass
class Survey:
    rows: int = 0
    columns: dict[str, Column] = field(default_factory=dict)
    """Under their paths. One that no row fills is not among them."""
    first_rows: list[Record] = field(default_factory=list)


def survey_rows(records: Iterable[Record]) -> Survey:
    survey = Survey()
    for record in records:
        survey.rows += 1
        if survey.rows <= _ROWS_KEPT:
            survey.first_rows.append(record)
        for path, kind, value in _parts(record.fields, ""):
            column = survey.columns.setdefault(path, Column())
            column.filled += 1
            column.kinds[kind] += 1
            if kind == "text":
                column.characters += len(str(value))
                if len(column.values) <= MOST_LABELS:
                    column.values.add(str(value).strip())
    return survey


def _parts(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Kind, Any]]:
    for key, given in fields.items():
        path, value = f"{prefix}{key}", unfolded(given)
        if is_turn_list(value):
            yield path, "turns", value
        elif isinstance(value, dict):
            yield path, "object", value
            yield from _parts(value, f"{path}.")
        elif isinstance(value, list):
            yield path, "list", value
            yield from _parts(dict(enumerate(value[: _MOST_ITEMS + 1])), f"{path}.")
        elif value not in (None, ""):
            yield path, "text", value


def is_in_a_long_list(path: str, survey: Survey) -> bool:
    """Only its first items have been looked at."""
    steps = path.split(".")
    lists = (".".join(steps[:count]) for count in range(1, len(steps)))
    return any(f"{name}.{_MOST_ITEMS}" in survey.columns for name in lists)
