"""CSV and TSV, as spreadsheets and scripts write them. Every value is text."""

import csv
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from megatron_ptune.data.readers.entries import (
    MOST_CHARACTERS,
    Entry,
    UnreadableError,
    numbered_lines,
    too_large,
)
from megatron_ptune.data.records import BadRowError, Fields, as_fields, plain_name
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.text_files import TextFile

_LINES_SEARCHED = 30
_QUOTE_FIX = 'Put the value in quotes, and write "" for each quote in it.'

Line = tuple[int, str]


@dataclass(frozen=True)
class _Header:
    number: int
    delimiter: str
    names: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, and so is no part of a value."""


def read_delimited(
    file: TextFile, names: Collection[str], remark: Callable[[str], None], *, tabs_first: bool
) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS + 1))
    lines = numbered_lines(file)
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        return
    top = [first, *islice(lines, _LINES_SEARCHED - 1)]
    header = _find_header(top, names, "\t,;|" if tabs_first else ",;\t|")

    above = [text for number, text in top if number < header.number]
    if titles := [text for text in above if text.strip(',;| \t\n"')]:
        passed = counted(len(titles), "line")
        remark(f"has {passed} above its header on line {header.number}: passed over.")

    below = deque((number, text) for number, text in top if number > header.number)
    for number, cells in _Rows(below, lines, header):
        if isinstance(cells, BadRowError):
            yield f"line {number}", cells
            continue
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != header.names:  # joined files repeat their header
            yield f"line {number}", _fields(header, cells)


def _find_header(lines: list[Line], names: Collection[str], delimiters: str) -> _Header:
    """The first line that has the most of the wanted names."""
    wanted = {plain_name(name) for name in (*names, "taskname")}
    candidates = []
    for number, line in lines:
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [cell.strip() for cell in cells]
            is_spaced = delimiter in line and line.count(f"{delimiter} ") == line.count(delimiter)
            candidates.append(_Header(number, delimiter, columns, is_spaced))

    def matches(header: _Header) -> int:
        return len(wanted.intersection(map(plain_name, header.names)))

    best = max(candidates, key=matches)
    if not matches(best):
        number, line = lines[0]
        raise UnreadableError(
            f"line {number}: found {line.strip()[:80]!r} and no header. Start the table with a "
            f"line that names its columns: {', '.join(names)}."
        )
    if len(best.names) != 1:
        return best
    # A title such as `Text` names one field too, but has fewer columns than the header.
    rivals = [header for header in candidates if matches(header) == matches(best)]
    return max(rivals, key=lambda header: len([name for name in header.names if name]))


def _fields(header: _Header, cells: list[str]) -> Fields | BadRowError:
    columns = len(header.names)
    # Spreadsheets add empty columns on the right, which a row need not have.
    needed = max(place for place, name in enumerate(header.names, 1) if name)
    is_short = len(cells) < needed
    is_long = any(map(str.strip, cells[columns:]))
    if is_short or is_long:
        fix = "Fill in the rest." if is_short else _QUOTE_FIX
        found = counted(len(cells), "value")
        return BadRowError(f"has {found} between {header.delimiter!r}, not {needed}. {fix}")
    pairs = zip_longest(header.names, cells[:columns], fillvalue="")
    return as_fields([(name, cell) for name, cell in pairs if name or cell])


class _Rows:
    """Splits lines into cells. After a broken quote, it goes on from the next line."""

    def __init__(self, waiting: deque[Line], rest: Iterator[Line], header: _Header) -> None:
        self._waiting, self._rest, self._header = waiting, rest, header
        self._taken: list[Line] = []
        self._size = 0

    def __iter__(self) -> Iterator[tuple[int, list[str] | BadRowError]]:
        header = self._header
        reader = csv.reader(
            _Pull(self._next_line),
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            strict=True,
        )
        while True:
            self._taken, self._size = [], 0
            try:
                cells: list[str] | BadRowError = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = self._without_quoting()
            else:
                spans_lines = len(self._taken) > 1
                if spans_lines and all(self._as_plain_tsv(text) for _, text in self._taken):
                    cells = BadRowError(
                        f"is one row or {len(self._taken)}, depending on whether quotes enclose "
                        f"a value. {_QUOTE_FIX}"
                    )
            yield self._taken[0][0], cells

    def _next_line(self) -> str:
        number, text = self._waiting.popleft() if self._waiting else next(self._rest)
        self._taken.append((number, text))
        self._size += len(text)
        if self._size > MOST_CHARACTERS + 1:
            raise too_large(f"line {self._taken[0][0]}")
        return text

    def _without_quoting(self) -> list[str] | BadRowError:
        self._waiting.extendleft(reversed(self._taken[1:]))
        cells = self._as_plain_tsv(self._taken[0][1])
        return cells or BadRowError(f"has a quote that does not enclose a value. {_QUOTE_FIX}")

    def _as_plain_tsv(self, line: str) -> list[str] | None:
        """Many TSV files know no quoting: their quotes are text."""
        if self._header.delimiter != "\t":
            return None
        cells = line.removesuffix("\n").split("\t")
        is_whole = len(cells) > 1 and len(cells) == len(self._header.names)
        return cells if is_whole else None


class _Pull:
    """An iterator that, unlike a generator, can go on after it has once run out."""

    def __init__(self, pull: Callable[[], str]) -> None:
        self._pull = pull

    def __iter__(self) -> "_Pull":
        return self

    def __next__(self) -> str:
        return self._pull()
