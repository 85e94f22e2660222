"""Running a global batch: dividing it, and giving each objective the outputs of its rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.data.shared_starts import batch_families
from megatron_ptune.model.adapter_bank import HeldAdapters
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.batching.packing import PromptOffsets, pack_sequences
from megatron_ptune.model.graphs.padded_batch import PaddedBatch
from megatron_ptune.model.graphs.training_graphs import CudaGraphRunner
from megatron_ptune.model.prompts.bundles import BundledParts
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.parallel.microbatches import assign_rows
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.tasks.objective import OBJECTIVES, Objective, RowScore
from megatron_ptune.tasks.outputs import Outputs

_Result = TypeVar("_Result")
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class _Group:
    """The rows of a microbatch that have one objective, and count towards one loss."""

    objective: Objective
    loss_number: int
    indices: list[int]
    rows: list[Row]
    counts: list[list[int]]


@dataclass(frozen=True)
class PackedRows:
    """One microbatch, with its rows grouped by objective."""

    groups: list[_Group]
    microbatch: Microbatch
    is_filler: bool = False
    """An empty microbatch still takes its turn in the schedule, with a row that does not count."""
    padded: PaddedBatch | None = None
    """For a training pass through a CUDA graph."""


@dataclass(frozen=True)
class PackedBatch:
    """A global batch that is ready for training: its rows, and this replica's microbatches."""

    rows: list[Row]
    """Those that need a pass."""
    microbatches: list[PackedRows]
    divisors: dict[str, int]
    """What each task's rows add to the divisor of the summed loss."""


class BatchRunner:
    """Runs global batches.

    Every rank calls each method with the same batch, and works on its own share. `prompts` has a
    task's parts, if it has a prompt, in the order of `tasks`.
    """

    def __init__(
        self,
        model: PromptedStage,
        tasks: Mapping[str, TaskSpec],
        micro_rows: int | None = None,
        held: HeldAdapters | None = None,
        loss_numbers: Mapping[str, int] | None = None,
    ) -> None:
        """The tasks' adapters are among their parts, unless they are `held` apart.

        `loss_numbers` says which of several losses each task counts towards, if not the one.
        """
        self._loss_numbers = loss_numbers or {}
        self.model, self._world, self._tasks = model, model.world, tasks
        self.micro_rows = micro_rows
        """None gives each replica one microbatch."""
        self._offsets = PromptOffsets(tasks.values(), None if held is None else held.slots)
        self._held = held or HeldAdapters()

    def prepare(self, rows: Sequence[Row], micro_rows: int | None = None) -> PackedBatch:
        """Pack rows for `backward`, without waiting for the device or for another rank."""
        rows = self._for_training(rows)
        run = [row for row in rows if self._objective(row).has_gradient(row)]
        microbatches = list(map(self._padded, self._divide(run, micro_rows))) if run else []
        return PackedBatch(run, microbatches, self._divisors(rows))

    def prepare_copies(self, rows: Sequence[Row], count: int) -> PackedBatch:
        """Pack rows as one microbatch, which every replica is to run that many times."""
        rows = self._for_training(rows)
        microbatch = self._padded(self.pack(dict(enumerate(rows))))
        return PackedBatch(rows, [microbatch] * count, self._divisors(rows))

    def backward(
        self, batch: PackedBatch | Sequence[Row], prompts: BundledParts, loss_scale: float = 1.0
    ) -> Tensor:
        """Add this replica's part of the scaled gradient to each bundle's `grad`.

        The gradient is that of all the rows' losses over all their divisors. Returns this rank's
        part of that mean, by loss number: the parts of all ranks add up to the whole.
        """
        batch = batch if isinstance(batch, PackedBatch) else self.prepare(batch)
        microbatches, divisor = batch.microbatches, sum(batch.divisors.values())
        prompts = self.model.with_bf16_adapters(prompts)
        first_passes = {
            objective: objective.first_pass(
                members, partial(self._first_pass, microbatches, prompts, objective)
            )
            for objective, members in _grouped(dict(enumerate(batch.rows)), self._objective).items()
        }
        count = 1 + max(self._loss_numbers.values(), default=0)
        parts = torch.zeros(count, device=self._world.device)

        def finish(packed: PackedRows, states: Tensor) -> tuple[Tensor, None]:
            if packed.is_filler:
                return (0 * states).sum(dtype=torch.float32), None
            outputs = self.outputs(packed, states, prompts)
            losses = [objective.loss(x, first_passes[objective]) for objective, x in outputs]
            for group, loss in zip(packed.groups, losses, strict=True):
                parts[group.loss_number].add_(loss.detach(), alpha=1 / divisor)
            return sum(losses[1:], losses[0]) / divisor * loss_scale, None

        forward = partial(self._training_pass, prompts)
        if microbatches:
            run_pipeline(self._world, microbatches, forward, finish, backward=True)
        return parts if self._world.holds_results else torch.zeros_like(parts)

    def score(self, rows: Sequence[Row], prompts: Parts) -> list[RowScore]:
        """Return each row's score, in order, on every rank."""

        def read(outputs: Outputs) -> list[RowScore]:
            return self._objective(outputs.rows[0]).score(outputs)

        scores = self._read_rows(self._divide(rows), prompts, read)
        return [scores[index] for index in range(len(rows))]

    def step_scores(self, rows: Sequence[Row]) -> dict[str, float]:
        """Return what the objectives say of a step's rows."""
        groups = _grouped(dict(enumerate(rows)), self._objective).items()
        scores = (objective.step_scores(list(members.values())) for objective, members in groups)
        return {name: value for of_one in scores for name, value in of_one.items()}

    def pack(self, rows: Mapping[int, Row]) -> PackedRows:
        """Return one microbatch of rows, which are given by their index in the global batch."""
        groups, sequences = [], list[InputSequence]()
        for (objective, number), members in _grouped(rows, self._group_of).items():
            by_row = [objective.sequences(row) for row in members.values()]
            counts = [[len(sequence.outputs) for sequence in each] for each in by_row]
            groups.append(_Group(objective, number, list(members), list(members.values()), counts))
            sequences += chain.from_iterable(by_row)
        microbatch = pack_sequences(
            sequences,
            self._offsets,
            self._world.device,
            share_prefix=self.model.can_share_prefix,
            longrope_threshold=self.model.stage.architecture.longrope_threshold,
            conv_history=self.model.stage.architecture.conv_history,
        )
        return PackedRows(groups, microbatch)

    def run_forward(
        self,
        packed: PackedRows,
        prompts: Parts,
        finish: Callable[[PackedRows, Tensor], tuple[Tensor, _Result]],
    ) -> list[_Result]:
        """Pass one microbatch through this replica. The last stage gets what `finish` gives."""
        return self._without_gradients([packed], prompts, finish)

    def outputs(
        self, packed: PackedRows, states: Tensor, prompts: Parts
    ) -> Iterator[tuple[Objective, Outputs]]:
        sizes = [sum(map(sum, group.counts)) for group in packed.groups]
        blocks = states.split(sizes) if len(sizes) > 1 else [states]
        for group, block in zip(packed.groups, blocks, strict=True):
            outputs = Outputs(
                group.indices,
                group.rows,
                block,
                group.counts,
                self._tasks,
                prompts,
                self.model.stage,
            )
            yield group.objective, outputs

    @cached_property
    def _graphs(self) -> CudaGraphRunner | None:
        return None if self.model.recorder is None else CudaGraphRunner(self.model.recorder)

    def _for_training(self, rows: Sequence[Row]) -> list[Row]:
        return [self._objective(row).training_row(self._tasks[row.task], row) for row in rows]

    def _padded(self, packed: PackedRows) -> PackedRows:
        graphs = self._graphs
        return packed if graphs is None else replace(packed, padded=graphs.pad(packed.microbatch))

    def _objective(self, row: Row) -> Objective:
        return OBJECTIVES[self._tasks[row.task].objective]

    def _group_of(self, row: Row) -> tuple[Objective, int]:
        return self._objective(row), self._loss_numbers.get(row.task, 0)

    def _divisors(self, rows: Sequence[Row]) -> dict[str, int]:
        by_task = _grouped(dict(enumerate(rows)), lambda row: row.task)
        objectives = {task: OBJECTIVES[self._tasks[task].objective] for task in by_task}
        return {task: objectives[task].divisor(x.values()) for task, x in by_task.items()}

    def _divide(self, rows: Sequence[Row], micro_rows: int | None = None) -> list[PackedRows]:
        micro_rows = micro_rows or self.micro_rows or len(rows)
        microbatches, lengths = [], [len(row) for row in rows]
        is_divided = micro_rows < len(rows) or self._world.data.size > 1
        families = batch_families(rows) if is_divided and self.model.can_share_prefix else ()
        for members in assign_rows(self._world, lengths, micro_rows, families):
            if members:
                microbatches.append(self.pack({index: rows[index] for index in members}))
            else:
                microbatches.append(replace(self.pack({0: min(rows, key=len)}), is_filler=True))
        return microbatches

    def _first_pass(
        self,
        microbatches: list[PackedRows],
        prompts: Parts,
        objective: Objective,
        read: Callable[[Outputs], Sequence[_Result]],
        rows: Sequence[Row] | None = None,
    ) -> dict[int, _Result]:
        microbatches = microbatches if rows is None else self._divide(rows)
        return self._read_rows(microbatches, prompts, read, objective)

    def _read_rows(
        self,
        microbatches: list[PackedRows],
        prompts: Parts,
        read: Callable[[Outputs], Sequence[_Result]],
        only: Objective | None = None,
    ) -> dict[int, _Result]:
        """Return what `read` gives for all replicas' rows, on every rank, without gradients."""

        def finish(packed: PackedRows, states: Tensor) -> tuple[Tensor, dict[int, _Result]]:
            values: dict[int, _Result] = {}
            for objective, outputs in self.outputs(packed, states, prompts):
                if only in (None, objective) and not packed.is_filler:
                    values.update(zip(outputs.indices, read(outputs), strict=True))
            return states, values

        here: dict[int, _Result] = {}
        for values in self._without_gradients(microbatches, prompts, finish):
            here |= values
        ranks = self._world.everyone.all_gather_object(here if self._world.holds_results else {})
        return {index: value for values in ranks for index, value in values.items()}

    def _without_gradients(
        self,
        microbatches: list[PackedRows],
        prompts: Parts,
        finish: Callable[[PackedRows, Tensor], tuple[Tensor, _Result]],
    ) -> list[_Result]:
        forward = partial(self._plain_pass, prompts)
        return run_pipeline(self._world, microbatches, forward, finish, backward=False)

    def _plain_pass(self, prompts: Parts, packed: PackedRows, received: Tensor | None) -> Tensor:
        return self.model(packed.microbatch, received, prompts, self._held)

    def _training_pass(
        self, prompts: BundledParts, packed: PackedRows, received: Tensor | None
    ) -> Tensor:
        if self._graphs is None or packed.padded is None:
            return self._plain_pass(prompts, packed, received)
        read = prompts.only(self.model.reads)

        def forward(batch: Microbatch, given: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
            return self.model(batch, given, read.with_tensors(tensors), self._held)

        states = self._graphs(forward, packed.padded, received, *read.tensors)
        is_last = self._world.is_last_stage
        return states[: len(packed.microbatch.output_indices)] if is_last else states


def _grouped(rows: Mapping[int, Row], key: Callable[[Row], _Key]) -> dict[_Key, dict[int, Row]]:
    groups: dict[_Key, dict[int, Row]] = defaultdict(dict)
    for index, row in rows.items():
        groups[key(row)][index] = row
    return groups
