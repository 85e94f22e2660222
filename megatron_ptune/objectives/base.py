"""What every objective does alike: dividing a global batch, and running its microbatches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.data.rows import Row
from megatron_ptune.parallel.microbatches import configure_microbatches, deal_rows
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.prompts.prompted_stage import PromptedStage

Result = TypeVar("Result")


@dataclass(frozen=True)
class RowScore:
    loss: float
    """Summed over the row's targets."""
    targets: int
    exact: bool | None = None
    """Whether greedy decoding would give the answer's very tokens."""
    prediction: str | None = None
    """Where it takes no decoding."""
    rank: int | None = None
    """Of the right document among the row's own, from 1."""


@dataclass(frozen=True)
class Work:
    members: list[int]
    """The rows that count, by their index in the global batch. None do in a filler."""
    rows: list[Row]
    packed: Microbatch


class Objective(ABC):
    """Every rank calls each method with the same global batch, and works on its own share."""

    def __init__(self, model: PromptedStage) -> None:
        self.model, self.stage, self._world = model, model.stage, model.world

    @abstractmethod
    def backward(
        self, rows: Sequence[Row], prompts: Parts, micro_rows: int, loss_scale: float = 1.0
    ) -> Tensor:
        """Add this replica's part of the scaled gradient to each part's `grad`.

        Returns this rank's part of the loss: the parts of all ranks add up to it.
        """

    @abstractmethod
    def score(self, rows: Sequence[Row], prompts: Parts, micro_rows: int) -> list[RowScore]:
        """Each row's score, in order, on every rank."""

    @abstractmethod
    def pack(self, rows: Sequence[Row]) -> Microbatch: ...

    def _backward(
        self,
        works: list[Work],
        prompts: Parts,
        loss_of: Callable[[Work, Tensor], Tensor],
        loss_scale: float,
    ) -> Tensor:
        def finish(work: Work, states: Tensor) -> tuple[Tensor, Tensor]:
            loss = loss_of(work, states) * bool(work.members)
            return loss * loss_scale, loss.detach()

        losses = self._run(works, prompts, finish, backward=True)
        if self._world.holds_results:
            return torch.stack(losses).sum()
        return torch.zeros((), device=self._world.device)

    def _for_each_row(
        self, works: list[Work], prompts: Parts, read: Callable[[Work, Tensor], Sequence[Result]]
    ) -> list[Result]:
        """Without gradients, in the global batch's order, on every rank."""

        def finish(work: Work, states: Tensor) -> tuple[Tensor, dict[int, Result]]:
            return states, dict(zip(work.members, read(work, states), strict=False))

        results = self._run(works, prompts, finish, backward=False)
        everyones = self._world.everyone.all_gather_object(
            results if self._world.holds_results else []
        )
        found = {index: x for own in everyones for result in own for index, x in result.items()}
        return [found[index] for index in range(len(found))]

    def _run(
        self,
        works: list[Work],
        prompts: Parts,
        finish: Callable[[Work, Tensor], tuple[Tensor, Result]],
        *,
        backward: bool,
    ) -> list[Result]:
        def forward(work: Work, received: Tensor | None) -> Tensor:
            return self.model(work.packed, received, prompts)

        return run_pipeline(self._world, works, forward, finish, backward=backward)

    def _divide(self, rows: Sequence[Row], micro_rows: int) -> list[Work]:
        configure_microbatches(self._world, len(rows), micro_rows)
        works = []
        for members in deal_rows(self._world, [len(row) for row in rows]):
            # An empty microbatch still takes its turn in the schedule, with a weightless row.
            own = [rows[index] for index in members] or [min(rows, key=len)]
            works.append(Work(members, own, self.pack(own)))
        return works
