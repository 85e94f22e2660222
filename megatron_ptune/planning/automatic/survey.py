"""What the fields of a file's rows hold, from one pass over them."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_ptune.data.conversations import is_turn_list
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import Record
from megatron_ptune.specs.label_sets import MOST_LABELS, are_labels

Kind = Literal["text", "list", "object", "turns"]

MOST_ITEMS = 12
"""Of a list, each of which can be a field of the template."""
_SAMPLE_ROWS = 500


@dataclass
class Column:
    """A field, or a part of one."""

    parent: str | None
    filled: int = 0
    characters: int = 0
    kinds: Counter[Kind] = field(default_factory=Counter)
    is_plain: bool = True
    """Whether every row gives it as text, even if that spells out a list or an object."""
    values: set[str] = field(default_factory=set)
    """Its different texts, until they are too many for labels."""

    @property
    def kind(self) -> Kind:
        """A text may happen to be in brackets, so the commonest counts."""
        return self.kinds.most_common(1)[0][0]

    @property
    def has_labels(self) -> bool:
        different = len(self.values)
        return self.kind == "text" and different > 1 and are_labels(different, self.filled)


@dataclass
class Survey:
    rows: int = 0
    columns: dict[str, Column] = field(default_factory=dict)
    """Under their paths. One that no row fills is not among them."""
    sample: list[Record] = field(default_factory=list)
    """From all over the file, which may be sorted by label."""

    @property
    def outermost(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.parent is None]

    def ancestors(self, name: str) -> list[str]:
        """From the outermost on."""
        parent = self.columns[name].parent
        return [] if parent is None else [*self.ancestors(parent), parent]


def survey_rows(records: Iterable[Record]) -> Survey:
    survey, draw = Survey(), random.Random(0)
    for record in records:
        survey.rows += 1
        if survey.rows <= _SAMPLE_ROWS:
            survey.sample.append(record)
        elif (place := draw.randrange(survey.rows)) < _SAMPLE_ROWS:
            survey.sample[place] = record
        for path, parent, kind, given in _parts(record.fields, None):
            column = survey.columns.setdefault(path, Column(parent))
            column.filled += 1
            column.kinds[kind] += 1
            if isinstance(given, list | dict):
                column.is_plain = False
                continue
            column.characters += len(str(given))
            if len(column.values) <= MOST_LABELS:
                column.values.add(str(given).strip())
    return survey


def _parts(
    fields: Mapping[Any, Any], parent: str | None
) -> Iterator[tuple[str, str | None, Kind, Any]]:
    for key, given in fields.items():
        path, value = str(key) if parent is None else f"{parent}.{key}", unfolded(given)
        if is_turn_list(value):
            yield path, parent, "turns", given
        elif isinstance(value, dict):
            yield path, parent, "object", given
            yield from _parts(value, path)
        elif isinstance(value, list):
            yield path, parent, "list", given
            yield from _parts(dict(enumerate(value[: MOST_ITEMS + 1])), path)
        elif value not in (None, ""):
            yield path, parent, "text", given
