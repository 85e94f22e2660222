"""What a column holds: prose, short texts, numbers, codes, or a question's options."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron_ptune.config.specs.label_sets import are_labels
from megatron_ptune.data.bad_answers import mark_fields
from megatron_ptune.training.auto import field_names as names
from megatron_ptune.training.auto.held_out import DOUBTFUL, as_classes, as_number, told_by_value
from megatron_ptune.training.auto.survey import Column, Survey

MOST = 0.8
"""The share of rows at which something is taken to hold of a column."""

_CELLS_READ = 200
_PROSE_WORDS = 3
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\W\d_]\S*")
_TIME = re.compile(r"(?=.{8,35}$)(\w{3},? ){0,2}\d[\w ,]{0,15}[-/.:]\d\d?[-/.:]\d+[\w :+.-]*")
_CODE = re.compile(r"(?=.*[\d/\\@])[\w.:/\\@#?=&%~-]{5,}|.*[/\\][^/\\]+\.\w{2,4}|https?:\S+", re.A)
_DIGITS_OF_AN_ID = 7
_YES_OR_NO = {"true", "false", "yes", "no", "good", "bad", "1", "0", "-1", "1.0", "0.0", "-1.0"}


def share(truths: Iterable[bool]) -> float:
    """Returns the share of the values that are true."""
    counts = Counter(truths)
    return counts[True] / max(1, counts.total())


@dataclass(frozen=True)
class Contents:
    """One column of a survey, and the kind of values that it holds."""

    name: str
    survey: Survey

    @property
    def column(self) -> Column:
        return self.survey.columns[self.name]

    @cached_property
    def some_cells(self) -> list[str]:
        cells = list(self.column.cells.values()) or sorted(self.column.values)
        return [cell[:500] for cell in cells[:: 1 + len(cells) // _CELLS_READ]]

    @cached_property
    def is_varied(self) -> bool:
        """Whether its values are too many to be a row's class or attribute."""
        different = len(self.column.values)
        return different > 1 and not are_labels(different, self.column.filled)

    @cached_property
    def repeats(self) -> bool:
        """Whether its sampled values occur twice on average, however many they are."""
        cells = self.column.cells.values()
        return 2 * len(set(cells)) <= len(cells)

    @cached_property
    def is_number(self) -> bool:
        return share(as_number(cell) is not None for cell in self.some_cells) >= MOST

    @cached_property
    def is_time(self) -> bool:
        return share(bool(_TIME.fullmatch(cell)) for cell in self.some_cells) >= MOST

    @cached_property
    def is_code(self) -> bool:
        """Whether it holds times, paths, addresses, hashes or the rows' numbers."""
        cells = self.some_cells
        if not self.is_number:
            are_codes = share(bool(_CODE.fullmatch(cell)) for cell in cells) >= MOST
            return self.is_time or (are_codes and self.is_varied)
        if len(set(cells)) < len(cells) or not all(map(str.isdecimal, cells)):
            return False
        numbers = list(map(int, cells))
        is_count = max(numbers) - min(numbers) < 2 * self.survey.rows
        return is_count or min(map(len, cells)) >= _DIGITS_OF_AN_ID

    @cached_property
    def is_prose(self) -> bool:
        cells = set(self.some_cells)  # so that a filler, such as `n/a`, counts once
        words = sum(len(_WORD.findall(cell)) for cell in cells)
        return words >= _PROSE_WORDS * len(cells) and not self.is_code

    def marks(self, answer_field: str | None) -> bool:
        """Returns whether it says if each answer is good. Reading the rows refuses the bad ones."""
        is_yes_or_no = {value.lower() for value in self.column.values} <= _YES_OR_NO
        return is_yes_or_no and bool(mark_fields([self.name], answer_field))

    @cached_property
    def is_recording(self) -> bool:
        kinds = self.survey.columns.get(f"{self.name}_type")
        return kinds is not None and "SPEECH" in {kind.upper() for kind in kinds.values}

    @cached_property
    def is_called_text(self) -> bool:
        """Whether it has a usual name of an input. `source` may as well name a website."""
        is_attribute = self.column.has_labels and not self.is_prose
        words = names.words_of(names.stem(self.name))  # all of them: a `gold_text` is an answer
        return self.is_recording or (bool(words) and words <= names.TEXTS and not is_attribute)

    @property
    def is_main_text(self) -> bool:
        """Whether a task could rest on it alone."""
        return (self.is_prose or self.is_called_text) and len(self.column.values) > 1

    @property
    def is_text(self) -> bool:
        is_short_text = self.is_varied and not (self.is_number or self.is_code)
        return self.is_prose or self.is_called_text or is_short_text


def are_twins(one: Column, other: Column) -> bool:
    """Returns whether two columns are the same labels under other names."""
    pairs = {(cell, other.cells.get(row)) for row, cell in one.cells.items()}
    are_paired = len(pairs) == len({x for x, _ in pairs}) == len({x for _, x in pairs})
    return one.has_labels and other.has_labels and are_paired


def find_options(survey: Survey, candidates: Sequence[str], target: str) -> list[str]:
    """Returns the series of columns, such as `A` to `D`, among which the answer chooses."""
    series = defaultdict(list)
    for name in candidates:
        stem = names.stem(name)
        words = names.words_of(stem) - {"question", "text", "label"}
        if not stem or (words and words <= names.OPTIONS):
            series[stem].append(Contents(name, survey))
    found = (x for x in series.values() if len(x) > 1 and _are_options(x, survey.columns[target]))
    return [field.name for fields in found for field in fields]


def _are_options(fields: list[Contents], answers: Column) -> bool:
    """Tells options from raters' labels, which agree, and from votes, which predict the answer."""
    columns = [field.column.cells for field in fields]
    rows = {row: [x[row] for x in columns if row in x] for row in answers.cells}
    if share(answers.cells[row] in cells for row, cells in rows.items()) >= MOST:
        return share(len(set(cells)) == len(cells) > 1 for cells in rows.values()) >= MOST
    labels = list(answers.cells.values())
    short = (x.column.cells for x in fields if x.is_number or not x.is_text)
    values = (as_classes([cells.get(row, "") for row in answers.cells]) for cells in short)
    can_choose = answers.has_labels and len(answers.values) <= len(fields) + 1  # or none of them
    return can_choose and all(told_by_value(x, labels) < DOUBTFUL for x in values)
