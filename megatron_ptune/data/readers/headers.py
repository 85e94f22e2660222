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
    """Of its line. 0 if the names were given instead."""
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
        given = set(map(plain_name, reading.columns))
        own = (x for x in candidates if set(map(plain_name, x.names)) == given)
        fitting = Counter(x.delimiter for x in candidates if len(x.names) == len(reading.columns))
        delimiter = max(fitting, key=fitting.__getitem__, default=candidates[0].delimiter)
        return next(own, Header(0, list(reading.columns), delimiter))
    if not reading.names:
        return _first_of_the_usual_width(candidates)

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


def _first_of_the_usual_width(candidates: list[Header]) -> Header:
    """For want of names to look for. A title is narrower than the rows."""
    tables = [x for x in candidates if sum(map(bool, x.names)) > 1] or candidates[:1]
    (usual, _), *_ = Counter((x.delimiter, len(x.names)) for x in tables).most_common(1)
    return next(x for x in tables if (x.delimiter, len(x.names)) == usual)
