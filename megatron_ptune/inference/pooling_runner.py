"""What stands in for the engine when the backbone is a BERT: one pass, and no cache."""

from collections.abc import Iterable, Iterator
from itertools import islice

from torch import Tensor

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.data.rows import NO_TOKENS, Labels, Row
from megatron_ptune.inference.requests import Generation, Request
from megatron_ptune.objectives.reading import ReadingObjective
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts


class Reader:
    def __init__(self, objective: ReadingObjective, prompts: Parts) -> None:
        self._objective, self._prompts = objective, prompts

    def run(
        self, requests: Iterable[Request | Generation], options: InferenceConfig, entropy: int
    ) -> Iterator[Generation]:
        """As `Engine.run`."""
        remaining = iter(requests)
        while batch := list(islice(remaining, options.max_batch_size)):
            results = iter(self._answer([x for x in batch if isinstance(x, Request)]))
            yield from (next(results) if isinstance(x, Request) else x for x in batch)

    def _answer(self, requests: list[Request]) -> list[Generation]:
        if not requests:
            return []
        objective, rows = self._objective, list(map(_as_row, requests))
        world = objective.model.world

        def finish(_: object, states: Tensor) -> tuple[Tensor, list[Generation]]:
            outputs = objective.read(rows, states, self._prompts)
            return states, list(map(self._result, rows, outputs))

        results = run_pipeline(
            world,
            [objective.pack(rows)],
            lambda packed, received: objective.model(packed, received, self._prompts),
            finish,
            backward=False,
        )
        return world.pipeline.broadcast_object(results, source=world.pipeline.size - 1)[0]

    def _result(self, row: Row, output: Tensor) -> Generation:
        task, cut = self._objective.tasks[row.task], row.truncated
        if task.objective == "retrieval":
            return Generation("", [], "embedding", truncated=cut, embedding=output[0].tolist())
        chances = None
        if task.objective == "classification":
            chances = dict(zip(task.choice_list, output[0].softmax(0).tolist(), strict=True))
        labels = self._objective.labels_of(row.task, output)
        return Generation(labels, [], "choice", probabilities=chances, truncated=cut)


def _as_row(request: Request) -> Row:
    question = request.question
    assert request.task is not None
    assert question.source is not None
    marks = Labels((len(question.source),), question.words, ())
    return Row(
        request.task,
        request.origin,
        question.source,
        NO_TOKENS,
        0,
        0,
        question.truncated,
        marks=marks,
    )
