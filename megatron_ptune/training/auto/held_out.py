"""How much a column tells of the answers, measured on rows that are held out one at a time."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

DOUBTFUL, LEAKING = 0.1, 0.5
"""The shares of the uncertainty from which a column is asked about, and from which it is a leak."""

_RARE = object()
"""Stands for all the values that occur once, so that having such a value is a cue too."""
_BINS = 8
_PRIOR_ROWS = 2
_MIN_EVIDENCE = 4.0
"""In nats. A gain below it, a likelihood ratio of 55, may well be chance."""
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")
"""Scripts without spaces are taken a character at a time."""
_CHARACTERS_READ = 150
_ROWS_OF_WORDS = 600


def as_classes(cells: Sequence[str]) -> list[Hashable]:
    """Returns a class for each cell: its text if that repeats, or its octile among numbers."""
    counts = Counter(cells)
    numbers = {cell: number for cell in counts if (number := as_number(cell)) is not None}
    if len(numbers) > 2 * _BINS and len(numbers) >= len(counts) - 2:
        ordered = sorted(numbers[cell] for cell in cells if cell in numbers)
        edges = [ordered[len(ordered) * n // _BINS] for n in range(1, _BINS)]
        return [bisect_left(edges, numbers[x]) if x in numbers else x for x in cells]
    return [cell if counts[cell] > 1 else _RARE for cell in cells]


def as_number(cell: str) -> float | None:
    """Returns the finite number that a cell spells, if any."""
    try:
        number = float(cell.replace(",", ".").removesuffix("%"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def words_in(text: str) -> list[str]:
    """Returns a text's words, without case."""
    return _WORD.findall(text.casefold())


def told_by_value(values: Sequence[Hashable], answers: Sequence[Hashable]) -> float:
    """Returns the share of the uncertainty about the answers that a column removes, from 0 to 1.

    It is the largest of three. All rows show a copy of the label. The rows without the commonest
    value show a reason that only some rows of one class have. The other direction shows a parent
    label, which follows from the answer but leaves most of it open.
    """
    if not answers:
        return 0.0
    losses = _losses([(value,) for value in values], answers)
    (commonest, _), *_ = Counter(values).most_common(1)
    unusual = [x for x, value in zip(losses, values, strict=True) if value != commonest]
    backwards = _losses([(answer,) for answer in answers], values)
    return max(map(_gain, (losses, unusual, backwards)))


def told_together(columns: Sequence[Sequence[str]], answers: Sequence[Hashable]) -> float:
    """Returns the share of the uncertainty that columns remove, by their values or their order.

    The order shows a match's winner beside both scores, or a mark beside the answer and the key.
    """
    values = zip(*map(as_classes, columns), strict=True)
    orders = map(_ranks, zip(*columns, strict=True))
    return max(_gain(_losses([(cue,) for cue in cues], answers)) for cues in (values, orders))


def _ranks(cells: Sequence[str]) -> tuple[int, ...]:
    """Returns each number's rank among a row's cells. A text has the place of its first copy."""
    numbers = [x for x in map(as_number, cells) if x is not None]
    if len(numbers) == len(cells):
        return tuple(map(sorted(numbers).index, numbers))
    return tuple(map(cells.index, cells))


def told_by_words(texts: Sequence[str], answers: Sequence[Hashable]) -> float:
    """Returns the share of the uncertainty that one word near either end of each text removes."""
    # A text that is repeated would predict its own copy.
    pairs = list(dict.fromkeys(zip(texts, answers, strict=True)))
    pairs = pairs[:: math.ceil(len(pairs) / _ROWS_OF_WORDS)]
    ends = (f"{text[:_CHARACTERS_READ]} {text[-_CHARACTERS_READ:]}" for text, _ in pairs)
    cues = [tuple(dict.fromkeys(words_in(text))) or ("",) for text in ends]
    return _gain(_losses(cues, [answer for _, answer in pairs]))


def _losses(
    cues: Sequence[Sequence[Hashable]], answers: Sequence[Hashable]
) -> list[tuple[float, float]]:
    """Returns each row's log loss without its cues and with them, from all the other rows.

    Of several cues, the one is used whose other rows agree most on an answer.
    """
    overall = Counter(answers)
    seen: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
    for row_cues, answer in zip(cues, answers, strict=True):
        for cue in row_cues:
            seen[cue][answer] += 1
    totals = {cue: counts.total() for cue, counts in seen.items()}
    leaders = {cue: counts.most_common(2) for cue, counts in seen.items() if totals[cue] > 1}

    def agreement(own: Hashable, cue: Hashable) -> float:
        others = (count - (answer == own) for answer, count in leaders.get(cue, ()))
        return max(others, default=0) / (totals[cue] - 1 + _PRIOR_ROWS)

    losses = []
    for row_cues, answer in zip(cues, answers, strict=True):
        cue = row_cues[0] if len(row_cues) == 1 else max(row_cues, key=partial(agreement, answer))
        prior = (overall[answer] - 0.5) / (len(answers) - 1 + len(overall) / 2)
        chance = (seen[cue][answer] - 1 + _PRIOR_ROWS * prior) / (totals[cue] - 1 + _PRIOR_ROWS)
        losses.append((-math.log(prior), -math.log(chance)))
    return losses


def _gain(losses: Sequence[tuple[float, float]]) -> float:
    before, after = sum(x for x, _ in losses), sum(x for _, x in losses)
    return 1 - after / before if before - after >= _MIN_EVIDENCE else 0.0
