"""Why a column may be unfit to be an input: it only keeps the books, or gives the answer away."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise

from megatron_ptune.training.auto import field_names as names
from megatron_ptune.training.auto.contents import MOST, Contents, are_twins, share
from megatron_ptune.training.auto.held_out import (
    DOUBTFUL,
    LEAKING,
    as_classes,
    told_by_value,
    told_by_words,
    told_together,
)

_MIN_ROWS = 10
_ROWS_COMPARED = 200
_END_OF_A_TEXT, _ROOM_FOR_A_MARK = 1000, 15
_SETTLED = 0.85
"""The share of what a copy of the label tells, from which a text's single words are suspect."""


@dataclass(frozen=True)
class Suspicion:
    """A reason not to read a column."""

    reason: str
    """Words that follow the column's name."""
    is_sure: bool
    """Whether the column can be left out without asking."""
    is_leak: bool = True
    holds_for_a_sole_text: bool = False
    """Whether to ask even if the rows have no other text."""


def bookkeeping(field: Contents, *, is_classified: bool) -> Suspicion | None:
    """Returns why a column says nothing of a row's content, whatever the answers are."""
    words, column = names.words_of(field.name), field.column
    if field.is_prose or field.is_recording:
        return None
    if field.is_called_text:
        is_path = field.is_code and not field.is_number
        return Suspicion("holds codes, times or paths", False, is_leak=False) if is_path else None
    if field.is_text and names.last_word(field.name) in names.TEXTS:
        return None
    is_index = field.is_number and bool(words & {"index", "unnamed"})
    if words & names.IDENTIFIERS or field.is_code or is_index:
        return Suspicion("is an identifier, a time or a path", True, is_leak=False)
    if is_classified and words & names.PROVENANCE:
        return Suspicion("says where the row or its label came from", True, is_leak=False)
    if len(column.values) == 1 and column.filled == field.survey.rows:
        return Suspicion("is the same in every row", True, is_leak=False)
    return None


@dataclass(frozen=True)
class Examiner:
    """The comparison of columns with the target, on the sampled rows that have an answer."""

    target: Contents
    fields: Sequence[Contents]
    """All that could be inputs."""
    options: Sequence[str]

    def suspicion(self, field: Contents) -> Suspicion | None:
        """Returns the weightiest reason not to read a field, if there is any."""
        if field.is_recording:
            return None
        if field.name in self.options:
            is_given_away = share(x == answer for _, x, answer in self._pairs(field)) == 1
            return Suspicion("is the right option in every row", False) if is_given_away else None
        if why := bookkeeping(field, is_classified=self._is_classified):
            return None if self._is_quoted(field) else why
        if field.marks(self.target.name):
            return Suspicion("marks answers as good or bad", True)
        if not self._answers:
            return None
        checks = (self._by_text, self._by_prediction, self._by_role)
        found = [why for check in checks for why in check(field)]
        return max(found, key=lambda x: x.is_sure, default=None)

    def joint_suspicions(self, fields: Sequence[Contents]) -> dict[str, Suspicion]:
        """Returns a doubt of each field that predicts the answers together with others."""
        found: dict[str, Suspicion] = {}
        for size in range(2, len(fields) + 1):
            for group in combinations(fields, size):
                if sum(x.name in found for x in group) > 1:  # those two explain it already
                    continue
                told = told_together(list(map(self._cells, group)), self._classes)
                if told >= DOUBTFUL:
                    reason = (
                        f"helps to predict {self.target.name!r}, by {told:.0%} on held-out rows"
                    )
                    found = {x.name: Suspicion(reason, False) for x in group} | found
        return found

    def _cells(self, field: Contents) -> list[str]:
        return [field.column.cells.get(row, "") for row in self._answers]

    @cached_property
    def _is_classified(self) -> bool:
        return self.target.column.has_labels or self.target.repeats or self.target.is_number

    @cached_property
    def _answers(self) -> dict[int, str]:
        return dict(sorted(self.target.column.cells.items()))

    @cached_property
    def _classes(self) -> list[Hashable]:
        """Each answer's class. Among free answers, only common ones such as `none` have one."""
        answers = list(self._answers.values())
        if self._is_classified:
            return as_classes(answers)
        counts = Counter(answers)
        return [x if counts[x] > max(2, len(answers) / 20) else None for x in answers]

    @cached_property
    def _told_by_a_copy(self) -> float:
        """The most that a column can tell. With few rows, that is well short of everything."""
        return told_by_value(self._classes, self._classes)

    def _pairs(self, field: Contents) -> list[tuple[int, str, str]]:
        """Returns the place, the cell and the answer of some rows that have both."""
        rows = [row for row in self._answers if row in field.column.cells]
        spread = rows[:: 1 + len(rows) // _ROWS_COMPARED]
        return [(row, field.column.cells[row], self._answers[row]) for row in spread]

    def _is_quoted(self, field: Contents) -> bool:
        """Returns whether the answers cite it, as they may an order's number or a date."""
        quoted = (len(cell) > 2 and cell in x != cell for _, cell, x in self._pairs(field))
        return not self._is_classified and share(quoted) > 1 - MOST

    def _by_prediction(self, field: Contents) -> Iterator[Suspicion]:
        """Yields what the column's values, presence and words tell of held-out answers."""
        column, target = field.column, repr(self.target.name)
        cells = self._cells(field)
        filled = sum(map(bool, cells))
        if filled < min(_MIN_ROWS, len(cells) / 10) and not field.is_called_text:
            yield Suspicion("is filled in too few rows to judge", not field.is_text)
        if field.is_text:
            (usual, count), *_ = Counter(cells).most_common(1)
            blanks = {"", usual} if count > len(cells) / 5 and field.is_varied else {""}
            if told_by_value([x in blanks for x in cells], self._classes) >= LEAKING / 2:
                yield Suspicion(f"is filled in for some values of {target} more than others", False)
        is_free_text = field.is_text and field.is_varied
        # A passage that is asked about several times, or a text given twice, is no leak.
        is_passage = is_free_text and field.is_prose and (field.is_called_text or not field.repeats)
        told = 0.0 if is_passage else told_by_value(as_classes(cells), self._classes)
        if told >= DOUBTFUL:
            # A finer label cannot be told from a short text that repeats, such as a shop's name.
            is_finer = filled >= MOST * len(cells) and len(set(cells)) > 2 * len(set(self._classes))
            is_leak = told >= LEAKING and not field.is_text and (field.is_number or not is_finer)
            labels = self.target.column
            is_copy = column.values <= labels.values or are_twins(column, labels)
            is_sure = is_leak or (is_copy and not field.is_called_text)
            yield Suspicion(f"predicts {target}, by {told:.0%} on held-out rows", is_sure)
        is_worded = is_free_text and self._is_classified and not field.is_called_text
        if is_worded and told_by_words(cells, self._classes) > _SETTLED * self._told_by_a_copy:
            yield Suspicion(f"has single words that nearly settle {target}", False)

    def _by_text(self, field: Contents) -> Iterator[Suspicion]:
        """Yields the ways in which the column spells out the answer of its own row."""
        pairs, columns = self._pairs(field), field.survey.columns
        options = [columns[name].cells for name in self.options]
        if share(any(x.get(row) == cell for x in options) for row, cell, _ in pairs) >= MOST:
            yield Suspicion("repeats one of the options", True)
        if not field.is_text and self.target.column.has_labels:
            return
        is_marked = _names_its_answer(pairs, set_apart=True)
        if share(_ends_with(cell, answer) for _, cell, answer in pairs) >= MOST:
            is_sure = self._only_repeats(field, pairs)
            yield Suspicion("has the answer in it", is_sure, holds_for_a_sole_text=is_marked)
        elif is_marked or (
            self.target.column.has_labels and _names_its_answer(pairs, set_apart=False)
        ):
            yield Suspicion("has the answer in it", False, holds_for_a_sole_text=is_marked)

    def _only_repeats(self, field: Contents, pairs: Sequence[tuple[int, str, str]]) -> bool:
        """Returns whether all it has beside the row's other texts is a template, as in Alpaca."""
        others = [x.column.cells for x in self.fields if x is not field and x.is_text]
        rests = set()
        for row, cell, answer in pairs:
            rest = cell
            for text in sorted((answer, *(x.get(row, "") for x in others)), key=len, reverse=True):
                rest = rest.replace(text, "")
            rests.add(rest)
        return 2 * len(rests) <= len(pairs)

    def _by_role(self, field: Contents) -> Iterator[Suspicion]:
        """Yields what no measure shows: that a field may have been written with the answer."""
        target, survey = self.target, field.survey
        outer = survey.ancestors(target.name)[:1]
        is_part = bool(outer) and survey.ancestors(field.name)[:1] == outer
        if is_part and names.words_of(outer[0]) & names.ANSWERS:
            yield Suspicion("is a part of the answer", True)
        if names.words_of(field.name) & names.WORKINGS:
            # A solution that is graded or summarised is an input.
            is_solved = names.main_words(target.name) == {"answer"} or bool(self.options)
            yield Suspicion("is named as the working of an answer", is_solved)
        if field.is_called_text:
            return
        if not target.column.has_labels:
            # Answers that seldom repeat cannot be predicted, so the held-out rows clear nothing.
            yield Suspicion("has no usual name of an input, and may come with the answer", False)
        elif _are_akin(field, target):
            yield Suspicion(f"is named or rated like {target.name!r}, and may come with it", False)


def _are_akin(field: Contents, target: Contents) -> bool:
    """Returns whether a field has the target's name in its own, judges it, or has its values."""
    words, own = names.words_of(field.name), names.main_words(target.name)
    is_judgement = bool(own & (names.ANSWERS - {"label"}) and words & names.JUDGEMENTS)
    # A column with a gap is saved by pandas as 4.0, beside another's 4.
    values, labels = ({x.removesuffix(".0") for x in y.column.values} for y in (field, target))
    is_rating = 2 * len(values & labels) > len(values | labels)
    return (bool(own) and own <= words) or is_judgement or is_rating


def _names_its_answer(pairs: Sequence[tuple[int, str, str]], *, set_apart: bool) -> bool:
    """Returns whether most texts have their own answer more often than another row's.

    The comparison clears a question that lists every label. An answer is set apart if it stands
    once at an end of the text and follows no word, as in `Label: spam` but not in `this is spam`.
    """
    at_start, at_end = list[bool](), list[bool]()
    for _, cell, answer in pairs:
        size = len(answer) + (_ROOM_FOR_A_MARK if set_apart else _END_OF_A_TEXT)
        other = next((x for _, _, x in pairs if x not in answer and answer not in x), answer)
        for found, text in ((at_start, cell[:size]), (at_end, cell[-size:])):
            more = _mentions(text, answer, set_apart) - _mentions(text, other, set_apart)
            found.append(more == 1 if set_apart else more > 0)
    return max(share(at_start), share(at_end)) >= MOST


def _mentions(text: str, answer: str, set_apart: bool) -> int:
    """Returns how often a text has the answer as whole words."""
    pieces = text.casefold().split(answer.casefold())
    return sum(
        not (before.rstrip(" ") if set_apart else before)[-1:].isalnum() and not after[:1].isalnum()
        for before, after in pairwise(pieces)
    )


def _ends_with(text: str, answer: str) -> bool:
    """Returns whether nothing follows the answer but a tag, such as an end token."""
    before, found, after = text.rpartition(answer)
    return bool(found) and not before[-1:].isalnum() and after.strip()[:1] in ("", "<")
