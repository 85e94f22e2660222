"""Each labelled row's loss, and its predicted answer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.tasks.objective import RowScore
from megatron_ptune.utils.spreading import spread

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor

_SAMPLES = 6


@dataclass(frozen=True)
class Scored:
    """An example with its loss and its prediction."""

    example: Example
    score: RowScore
    prediction: str | None
    sample: str | None = None
    """The answer, if it is one of the few to show beside a teacher's."""
    was_asked_truncated: bool = False
    """Whether its input was cut to leave room for the prediction."""


def count_truncated(scored: Sequence[Scored]) -> int:
    """Return how many of the rows were cut, for their loss or for their prediction."""
    return sum(one.example.row.truncated or one.was_asked_truncated for one in scored)


def grouped(scored: Sequence[Scored], key: Callable[[Example], str]) -> dict[str, list[Scored]]:
    """Return the rows grouped by a key of their examples."""
    groups = defaultdict(list)
    for one in scored:
        groups[key(one.example)].append(one)
    return groups


def mean_loss(scored: Sequence[Scored]) -> float:
    """Return the rows' loss for each target."""
    return sum(x.score.loss for x in scored) / sum(x.score.targets for x in scored)


def score_examples(
    predictor: "Predictor",
    examples: Sequence[Example],
    builders: Mapping[str, RequestBuilder],
    limits: EngineLimits,
    batch: BatchSizes,
    after_batch: Callable[[int], None],
) -> list[Scored]:
    """Return each example with its loss, and its prediction if `builders` has its task.

    `after_batch` is told how many rows that batch had; each row is counted once for its loss and
    once for its prediction.
    """
    examples = list(examples)
    order = list(range(len(examples)))
    if predictor.model.can_share_prefix:  # rows that start alike then meet in a batch
        order.sort(key=lambda n: (examples[n].row.task, examples[n].row.decoder_ids.tobytes()))
    scores: dict[int, RowScore] = {}
    for start in range(0, len(examples), batch.global_size):
        numbers = order[start : start + batch.global_size]
        rows = [examples[number].row for number in numbers]
        scores.update(zip(numbers, predictor.score(rows, batch.micro_size), strict=True))
        after_batch(len(rows))

    def request_for(number: int) -> Request:
        return builders[examples[number].row.task].for_row(examples[number].record)

    decoded = {n: x for n, x in enumerate(examples) if x.row.has_answer and x.row.task in builders}
    shown = _to_show(decoded)
    asked = [n for n in order if n in decoded and (examples[n].answers or n in shown)]
    scored = [Scored(x, scores[n], scores[n].prediction) for n, x in enumerate(examples)]
    answers = predictor.answer(asked, request_for, limits)
    for count, (number, generation) in enumerate(answers, 1):
        if examples[number].answers:
            scored[number] = replace(
                scored[number], prediction=generation.text, was_asked_truncated=generation.truncated
            )
        if number in shown:
            scored[number] = replace(scored[number], sample=generation.text)
        if count % batch.global_size == 0:
            after_batch(batch.global_size)
    return scored


def _to_show(examples: Mapping[int, Example]) -> set[int]:
    """Return the numbers of a few rows, from all over each task's, to show beside a teacher's."""
    by_task = defaultdict(list)
    for number, example in examples.items():
        if example.teacher is not None:
            by_task[example.row.task].append(number)
    return {number for numbers in by_task.values() for number in spread(numbers, _SAMPLES)}
