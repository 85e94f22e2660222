"""The trainer's batches. Each is packed while the device still computes the one before."""

import math

from megatron_ptune.data.rows import Row
from megatron_ptune.formats.storage.stored_schema import Progress
from megatron_ptune.parallel.microbatches import heaviest_microbatch
from megatron_ptune.tasks.batch_runner import PackedBatch
from megatron_ptune.training.plan.run_plan import RunData
from megatron_ptune.training.rollouts import Rollouts
from megatron_ptune.training.train_step import TrainStep

_ROWS_WALKED = 100_000
_CPU_TOKENS = 256  # so many keep a CPU busy, and further groups would share next to nothing


class BatchFeed:
    """The source of packed batches."""

    def __init__(
        self, data: RunData, step: TrainStep, micro_rows: int, rollouts: Rollouts | None
    ) -> None:
        self._data, self._micro_rows, self._rollouts = data, micro_rows, rollouts
        self._runner, self._table, self._world = step.runner, step.table, step.world
        self._ahead: dict[int, tuple[list[Row], PackedBatch]] = {}
        """The latest batch that was packed, by the samples consumed before it."""

    def rows(self, progress: Progress) -> list[Row]:
        """The next step's rows, with any answers that are sampled for them."""
        if self._rollouts is None:
            return self._data.batch(progress.consumed_samples)
        examples = self._data.examples(progress.consumed_samples)
        return self._rollouts.rows(examples, self._table.current_parts(), progress.step)

    def packed_ahead(self, progress: Progress) -> tuple[list[Row], PackedBatch] | None:
        """The next step's rows and their packed form, if they were packed ahead."""
        return self._ahead.get(progress.consumed_samples)

    def pack(self, rows: list[Row]) -> PackedBatch:
        micro_rows = self._micro_rows
        if self._rollouts is not None and self._world.device.type == "cpu":
            micro_rows = min(micro_rows, math.ceil(_CPU_TOKENS * len(rows) / sum(map(len, rows))))
        return self._runner.prepare(rows, micro_rows)

    def pack_ahead(self, consumed_samples: int) -> None:
        if self._rollouts is None:  # or its answers wait for this step's update
            rows = self._data.batch(consumed_samples)
            self._ahead = {consumed_samples: (rows, self.pack(rows))}

    def heaviest_rows(self, consumed_samples: int, steps: int) -> list[Row]:
        """Returns the rows of the microbatch with the most tokens in the coming steps."""
        lengths, candidates = self._data.training.lengths(), list[list[int]]()
        for numbers in self._data.coming_batches(consumed_samples, steps, _ROWS_WALKED):
            members = heaviest_microbatch(self._world, lengths[numbers].tolist(), self._micro_rows)
            candidates.append([numbers[member] for member in members])
        heaviest = max(candidates, key=lambda numbers: lengths[numbers].sum())
        return [self._data.training[number].row for number in heaviest]
