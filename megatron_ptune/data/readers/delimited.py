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
    top = list(islice((line for line in lines if line[1].strip()), 1))
    if not top:
        return
    top += islice(lines, _LINES_SEARCHED - 1)
    header = _find_header(top, names, "\t,;|" if tabs_first else ",;\t|")
    if above := sum(bool(text.strip(',;| \t\n"')) for n, text in top if n < header.number):
        remark(
            f"has {counted(above, 'line')} above its header on line {header.number}: passed over."
        )
    rows = _Rows(deque(line for line in top if line[0] > header.number), lines, header)
    for number, cells in rows:
        if isinstance(cells, BadRowError):
            yield f"line {number}", cells
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header.names:
            yield f"line {number}", _fields(header, cells)


def _find_header(lines: list[Line], names: Collection[str], delimiters: str) -> _Header:
    """The first line that has the most of the wanted names."""
    wanted = {plain_name(name) for name in (*names, "taskname")}
    candidates = []
    for number, line in lines:
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            candidates.append(_Header(number, delimiter, [x.strip() for x in cells], is_spaced))

    def matches(header: _Header) -> int:
        return len(wanted.intersection(map(plain_name, header.names)))

    best = max(candidates, key=matches)
    if not matches(best):
        number, line = lines[0]
        raise UnreadableError(
            f"line {number}: found {line.strip()[:80]!r} and no header. Start the table with a "
            f"line that names its columns: {', '.join(names)}."
        )
    # A title such as `Text` names one field too, but has fewer columns than the header.
    rivals = [header for header in candidates if matches(header) == matches(best)]
    return max(rivals, key=lambda x: sum(map(bool, x.names))) if len(best.names) == 1 else best


def _fields(header: _Header, cells: list[str]) -> Fields | BadRowError:
    columns = len(header.names)
    named = max(place for place, name in enumerate(header.names, 1) if name)
    if len(cells) < named or any(map(str.strip, cells[columns:])):
        fix = "Fill in the rest." if len(cells) < named else _QUOTE_FIX
        found = counted(len(cells), "value")
        return BadRowError(f"has {found} between {header.delimiter!r}, not {named}. {fix}")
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
                if len(self._taken) > 1 and all(self._as_plain_tsv(x) for _, x in self._taken):
                    cells = BadRowError(
                        f"is one row or {len(self._taken)}, depending on whether quotes enclose "
                        f"a value. {_QUOTE_FIX}"
                    )
            yield self._taken[0][0], cells

    def _next_line(self) -> str:
        line = self._waiting.popleft() if self._waiting else next(self._rest)
        self._taken.append(line)
        self._size += len(line[1])
        if self._size > MOST_CHARACTERS + 1:
            raise too_large(f"line {self._taken[0][0]}")
        return line[1]

    def _without_quoting(self) -> list[str] | BadRowError:
        self._waiting.extendleft(reversed(self._taken[1:]))
        cells = self._as_plain_tsv(self._taken[0][1])
        return cells or BadRowError(f"has a quote that does not enclose a value. {_QUOTE_FIX}")

    def _as_plain_tsv(self, line: str) -> list[str] | None:
        """Many TSV files know no quoting: their quotes are text."""
        cells = line.removesuffix("\n").split("\t")
        is_whole = self._header.delimiter == "\t" and len(cells) == len(self._header.names) > 1
        return cells if is_whole else None


class _Pull:
    """An iterator that, unlike a generator, can go on after it has once run out."""

    def __init__(self, pull: Callable[[], str]) -> None:
        self._pull = pull

    def __iter__(self) -> "_Pull":
        return self

    def __next__(self) -> str:
        return self._pull()
