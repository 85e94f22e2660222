"""A table's header: which line it is, and the fields that it makes of a row's cells."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from megatron_ptune.data.readers.entries import Reading
from megatron_ptune.data.records import Fields, as_fields, plain_name
from megatron_ptune.utils.errors import counted

LINES_SEARCHED = 30


@dataclass(frozen=True)
class Header:
    number: int
    """Of its line. If the names were given instead, of the last line before the rows."""
    names: list[str]
    delimiter: str = ""

    @property
    def width(self) -> int:
        """Spreadsheets add empty columns on the right, which a row need not have."""
        return max((place for place, name in enumerate(self.names, 1) if name), default=0)

    def is_row(self, cells: Sequence[Any]) -> bool:
        """Joined files repeat their header."""
        texts = [str(cell).strip() for cell in cells]
        return any(texts) and texts != self.names

    def fields(self, cells: Sequence[Any]) -> Fields:
        pairs = zip_longest(self.names, cells[: len(self.names)], fillvalue="")
        return as_fields([(name, cell) for name, cell in pairs if name or cell])


def find_header(candidates: list[Header], reading: Reading) -> Header | None:
    """The candidates are the first lines, each split by every delimiter, the likeliest first."""
    if reading.columns:
        return _with_columns(candidates, reading.columns)
    if not reading.names:
        return _likeliest(candidates)

    def matches(header: Header) -> int:
        return reading.count_wanted(header.names)

    best = max(candidates, key=matches)
    if not matches(best):
        return None
    if len(best.names) != 1:
        return best
    # A title such as `Text` names one field too, but has fewer columns than the header.
    rivals = [header for header in candidates if matches(header) == matches(best)]
    return max(rivals, key=lambda header: len([name for name in header.names if name]))


def no_header(first_line: str, reading: Reading) -> str:
    return (
        f"found {first_line.strip()[:80]!r} and no header. Start the table with a line that names "
        f"its columns ({', '.join(reading.names)}), or list them in model.data.columns."
    )


def remark_on_titles(count: int, header: Header, reading: Reading) -> None:
    if count:
        passed = counted(count, "line")
        reading.remark(f"has {passed} above its header on line {header.number}: passed over.")


def _with_columns(candidates: list[Header], columns: Sequence[str]) -> Header:
    """They are given for all of a run's tables, and some may have a header after all."""
    given = set(map(plain_name, columns))
    own = (x for x in candidates if given <= set(map(plain_name, x.names)))
    fitting = Counter(x.delimiter for x in candidates if len(x.names) == len(columns))
    delimiter = max(fitting, key=fitting.__getitem__, default=candidates[0].delimiter)
    is_excels_hint = candidates[0].names[0].startswith("sep=")
    return next(own, Header(candidates[0].number * is_excels_hint, list(columns), delimiter))


def _likeliest(candidates: list[Header]) -> Header:
    """For want of names to look for: the first that has as many as the rows mostly have values."""
    tables = [x for x in candidates if x.width > 1] or candidates[:1]
    (usual, _), *_ = Counter((x.delimiter, x.width) for x in tables).most_common(1)
    delimiter, width = usual
    return next(x for x in tables if x.delimiter == delimiter and x.width >= width)
