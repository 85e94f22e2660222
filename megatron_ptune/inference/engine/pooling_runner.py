"""One step of a backbone that only reads, such as BERT: one pass, and no KV cache."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.data.encoder_rows import labelled_row
from megatron_ptune.data.rows import Row
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sequences import SequenceState
from megatron_ptune.inference.engine.step_output import StepOutput
from megatron_ptune.model.prompts.prompt_registry import PromptRegistry
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.tasks.batch_runner import BatchRunner, PackedRows
from megatron_ptune.tasks.pooling import PoolingObjective


class PoolingRunner:
    """The engine's runner for an encoder, which answers each request in one step."""

    def __init__(self, model: PromptedStage, registry: PromptRegistry) -> None:
        self._model, self._registry = model, registry

    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        self._registry.acquire(request.task)
        return SequenceState(request_id, request)

    def release(self, sequence: SequenceState) -> None:
        self._registry.release(sequence.request.task)

    def reserve(self, sequence: SequenceState, budget: int) -> int:
        return len(sequence.request.input)

    def free(self, sequence: SequenceState) -> None:
        """Do nothing, since there is no cache."""

    def recover(self, sequences: Sequence[SequenceState]) -> None:
        """Do nothing, since there is no cache."""

    def shrink(self) -> None:
        """Do nothing, since there is no cache."""

    def forget(self, task: str | None) -> None:
        """Do nothing, since there is no cache."""

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> list[StepOutput]:
        turns = self._registry.adapters.turns([x.request.task for x in sequences])
        return [output for turn in turns for output in self._answer(sequences[turn])]

    def _answer(self, sequences: Sequence[SequenceState]) -> list[StepOutput]:
        rows = dict(enumerate(_as_row(sequence.request) for sequence in sequences))
        tasks, prompts = self._registry.select(row.task for row in rows.values())
        held, world = self._registry.adapters.hold(tasks), self._model.world
        runner = BatchRunner(self._model, tasks, held=held)

        def finish(packed: PackedRows, states: Tensor) -> tuple[Tensor, dict[int, Generation]]:
            results: dict[int, Generation] = {}
            for objective, outputs in runner.outputs(packed, states, prompts):
                assert isinstance(objective, PoolingObjective)
                for index, result in zip(outputs.indices, objective.predict(outputs), strict=True):
                    task, given = tasks[rows[index].task], sequences[index].request.input
                    results[index] = objective.finish(task, given, result)
            return states, results

        results = runner.run_forward(runner.pack(rows), prompts, finish)
        (by_index,) = world.pipeline.broadcast_object(results, source=world.pipeline.size - 1)
        return [StepOutput(x.request_id, result=by_index[n]) for n, x in enumerate(sequences)]


def _as_row(request: Request) -> Row:
    assert request.task is not None
    return labelled_row(request.task, request.origin, [request.input], ())
