"""Each labelled row's loss, and its predicted answer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import Generation, with_calls
from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.data.records import TooLongError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.inference.evaluation.call_metrics import CALL_ACCURACY, TurnCalls, in_order
from megatron_ptune.tasks.objective import OBJECTIVES, RowScore

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor
    from megatron_ptune.parallel.group import Group

_UNSCORED = RowScore(0.0, 1)


@dataclass(frozen=True)
class Scored:
    """An example with its loss and its prediction."""

    example: Example
    score: RowScore
    prediction: str | None
    sample: str | None = None
    """The answer, if it was written to be judged, or to stand beside a teacher's."""
    sample_tokens: int | None = None
    was_asked_truncated: bool = False
    """Whether its input was cut to leave room for the prediction."""
    calls: TurnCalls | None = None
    """In a conversation, if the turn has tools or a call is due."""
    probabilities: Mapping[str, float] | None = None
    """Those of its task's choices."""
    earlier: tuple["Scored", ...] = ()
    """A conversation's predicted turns before the last. Each has the whole row's `score`."""


class Judge(Protocol):
    """What gives some tasks' answers their rewards."""

    def __contains__(self, task: str) -> bool: ...

    def of(self, answers: Sequence[Scored], ranks: "Group") -> list[float]: ...


def turns_of(scored: Sequence[Scored], metric: str = "") -> list[Scored]:
    """Return the rows' answers that count for a metric. A conversation has one for each turn."""
    turns = [turn for one in scored for turn in (*one.earlier, one)]
    return [x for x in turns if x.calls is not None] if metric == CALL_ACCURACY else turns


def count_truncated(scored: Sequence[Scored]) -> int:
    """Return how many of the rows were cut, for their loss or for their prediction."""
    return sum(
        one.example.row.truncated or any(x.was_asked_truncated for x in turns_of([one]))
        for one in scored
    )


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
    rewards: Judge,
    *,
    beside_teacher: bool = True,
) -> list[Scored]:
    """Return each example with its loss, and its prediction if `builders` has its task.

    `after_batch` is told how many rows that batch had; each row is counted once for its loss and
    once for its prediction. With `beside_teacher`, a distilled row needs no label for one. A row
    that has one of the `rewards` needs a builder, and its loss is its prediction's reward, negated.
    """
    examples = list(examples)
    order = list(range(len(examples)))
    if predictor.model.can_share_prefix:  # rows that start alike then meet in a batch
        order.sort(key=lambda n: (examples[n].row.task, examples[n].row.decoder_ids.tobytes()))
    scores = {n: _UNSCORED for n in order if examples[n].row.task in rewards}
    rewarded, with_loss = list(scores), [n for n in order if n not in scores]
    for start in range(0, len(with_loss), batch.global_size):
        numbers = with_loss[start : start + batch.global_size]
        rows = [examples[number].row for number in numbers]
        scores.update(zip(numbers, predictor.score(rows, batch.micro_size), strict=True))
        after_batch(len(rows))

    judged = {k for k, x in builders.items() if OBJECTIVES[x.task.objective].learns_from_feedback}
    shown = {n for n, x in enumerate(examples) if x.row.task in judged}
    decoded = {n for n, x in enumerate(examples) if x.row.has_answer and x.row.task in builders}
    shown |= {n for n in decoded if examples[n].teacher is not None and beside_teacher}
    turns = {
        n: [Scored(x, scores[n], scores[n].prediction, probabilities=scores[n].probabilities)]
        for n, x in enumerate(examples)
    }
    asked = []
    for number in (n for n in order if n in shown or (n in decoded and examples[n].answers)):
        turns[number] = _as_turns(turns[number][0], builders[examples[number].row.task])
        asked += [(number, k) for k, x in enumerate(turns[number]) if not x.was_asked_truncated]

    def request_for(place: tuple[int, int]) -> Request:
        example = turns[place[0]][place[1]].example
        return builders[example.row.task].for_row(example.record)

    answers, finished = predictor.answer(asked, request_for, limits), 0
    for count, ((number, turn), generation) in enumerate(answers, 1):
        turns[number][turn] = _answered(turns[number][turn], generation, is_shown=number in shown)
        finished += turn == len(turns[number]) - 1
        if count % batch.global_size == 0:
            after_batch(finished)
            finished = 0
    scored = [replace(last, earlier=tuple(earlier)) for *earlier, last in turns.values()]
    if rewarded:
        values = rewards.of([scored[n] for n in rewarded], predictor.world.everyone)
        for number, reward in zip(rewarded, values, strict=True):
            scored[number] = replace(scored[number], score=RowScore(-reward, 1, reward=reward))
    return scored


def as_answers(
    example: Example, builder: RequestBuilder, generations: Sequence[Generation]
) -> list[Scored]:
    """Return some answers to a row's last turn, in the form that a reward is given."""
    turn = _as_turns(Scored(example, _UNSCORED, None), builder)[-1]
    return [_answered(turn, generation, is_shown=True) for generation in generations]


def _as_turns(scored: Scored, builder: RequestBuilder) -> list[Scored]:
    """Return a row's turns, each with its right answer in the form that predictions have."""
    example, turns = scored.example, list[Scored]()
    asked = builder.encoder.asked_turns(example.record) if example.answers else []
    for turn in asked if example.teacher is None else asked[-1:]:
        due = in_order(turn.reply.calls)
        one = replace(scored, calls=TurnCalls(due) if due or turn.has_tools else None)
        answer = with_calls(turn.reply.text, due)
        if turn is asked[-1]:
            own = replace(example, answers=(answer, *example.answers[1:]))
        else:
            row = replace(example.row, origin=f"{example.row.origin}, turn {turn.number}")
            own = replace(example, row=row, record=turn.record, answers=(answer,))
            if example.row.truncated and not _can_be_asked(own, builder):
                one = replace(one, prediction="", was_asked_truncated=True)
        turns.append(replace(one, example=own))
    return turns or [scored]


def _can_be_asked(example: Example, builder: RequestBuilder) -> bool:
    """A row that fits once it is cut may have lost a question that is too long by itself."""
    try:
        builder.encoder.encode_input(example.record)
    except TooLongError:
        return False
    return True


def _answered(turn: Scored, generation: Generation, *, is_shown: bool) -> Scored:
    made = in_order(generation.tool_calls or ())
    text = with_calls(generation.text, made)
    turn = replace(turn, sample=text, sample_tokens=len(generation.tokens)) if is_shown else turn
    if not turn.example.answers:
        return turn
    calls = turn.calls and TurnCalls(turn.calls.due, made, generation.has_invalid_call)
    turn = replace(turn, probabilities=generation.probabilities)
    return replace(turn, prediction=text, was_asked_truncated=generation.truncated, calls=calls)
