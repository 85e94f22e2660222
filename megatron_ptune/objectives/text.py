"""Predicting a row's answer. The loss is the sum over target tokens, over their global count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.data.packing import Microbatch, PromptPlaces, pack_rows
from megatron_ptune.data.rows import Row
from megatron_ptune.kernels.loss import score_tokens, token_losses
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.parallel.microbatches import configure_microbatches, deal_rows
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts, stack_parts

Result = TypeVar("Result")


@dataclass(frozen=True)
class RowScore:
    loss: float
    """Summed over the row's targets."""
    targets: int
    exact: bool | None
    """Whether greedy decoding would give the answer's very tokens; None without an answer."""


@dataclass(frozen=True)
class _Work:
    members: list[int]
    """The rows that count, by their index in the global batch. None do in a filler."""
    packed: Microbatch
    labels: Tensor


class TextObjective:
    """Every rank calls each method with the same global batch, and works on its own share."""

    def __init__(self, stage: Stage, places: PromptPlaces, *, share_prefix: bool) -> None:
        self.stage, self._world = stage, stage.runtime.world
        self._places, self._share_prefix = places, share_prefix

    def backward(
        self, rows: Sequence[Row], prompts: Parts, micro_rows: int, loss_scale: float = 1.0
    ) -> Tensor:
        """Add this replica's part of the scaled gradient to each part's `grad`.

        Returns this rank's part of the loss: the parts of all ranks add up to it.
        """
        targets = sum(len(row.target_positions) for row in rows)

        def finish(work: _Work, states: Tensor) -> tuple[Tensor, Tensor]:
            total = token_losses(self.stage.vocabulary, states, work.labels).sum()
            loss = total * (bool(work.members) / targets)
            return loss * loss_scale, loss.detach()

        losses = self._run(rows, prompts, micro_rows, finish, backward=True)
        if self._world.holds_results:
            return torch.stack(losses).sum()
        return torch.zeros((), device=self._world.device)

    def score(self, rows: Sequence[Row], prompts: Parts, micro_rows: int) -> list[RowScore]:
        """Each row's score, in order, on every rank."""

        def finish(work: _Work, states: Tensor) -> tuple[Tensor, dict[int, RowScore]]:
            losses, best = score_tokens(self.stage.vocabulary, states, work.labels)
            ends = np.cumsum([len(rows[index].target_positions) for index in work.members])
            by_row = zip(
                work.members,
                np.split(losses.cpu().numpy(), ends),
                np.split(best.cpu().numpy(), ends),
                strict=False,
            )
            return losses, {index: _score_row(rows[index], *own) for index, *own in by_row}

        results = self._run(rows, prompts, micro_rows, finish, backward=False)
        everyones = self._world.everyone.collect(results if self._world.holds_results else [])
        scores = {i: score for own in everyones for result in own for i, score in result.items()}
        return [scores[index] for index in range(len(rows))]

    def _run(
        self,
        rows: Sequence[Row],
        prompts: Parts,
        micro_rows: int,
        finish: Callable[[_Work, Tensor], tuple[Tensor, Result]],
        *,
        backward: bool,
    ) -> list[Result]:
        def forward(work: _Work, received: Tensor | None) -> Tensor:
            return self.stage(work.packed, received, stack_parts(prompts))

        works = self._divide(rows, micro_rows)
        return run_pipeline(self._world, works, forward, finish, backward=backward)

    def _divide(self, rows: Sequence[Row], micro_rows: int) -> list[_Work]:
        configure_microbatches(self._world, len(rows), micro_rows)
        device = self._world.device
        works = []
        for members in deal_rows(self._world, [len(row) for row in rows]):
            # An empty microbatch still takes its turn in the schedule, with a weightless row.
            own = [rows[index] for index in members] or [min(rows, key=len)]
            packed = pack_rows(own, self._places, device, share_prefix=self._share_prefix)
            labels = np.concatenate([row.text[row.target_positions + 1] for row in own])
            works.append(_Work(members, packed, to_device(labels.astype(np.int64), device)))
        return works


def _score_row(row: Row, losses: np.ndarray, best: np.ndarray) -> RowScore:
    answer = row.text[row.answer_start :]
    # Greedy decoding reproduces an answer just when each of its tokens is the likeliest in place.
    exact = bool((best[-len(answer) :] == answer).all()) if row.has_answer else None
    return RowScore(float(losses.sum(dtype=np.float64)), len(losses), exact)
