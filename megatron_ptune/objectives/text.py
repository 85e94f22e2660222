"""Predicting a row's answer. The loss is the sum over target tokens, over their global count."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.packing import pack_rows
from megatron_ptune.data.rows import Row
from megatron_ptune.kernels.loss import score_tokens, token_losses
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.objectives.base import Objective, RowScore, Work
from megatron_ptune.prompts.parts import Parts


class TextObjective(Objective):
    def backward(
        self, rows: Sequence[Row], prompts: Parts, micro_rows: int, loss_scale: float = 1.0
    ) -> Tensor:
        targets = sum(len(row.target_positions) for row in rows)

        def loss_of(work: Work, states: Tensor) -> Tensor:
            return token_losses(self.stage.vocabulary, states, self._labels(work)).sum() / targets

        return self._backward(self._divide(rows, micro_rows), prompts, loss_of, loss_scale)

    def score(self, rows: Sequence[Row], prompts: Parts, micro_rows: int) -> list[RowScore]:
        def read(work: Work, states: Tensor) -> list[RowScore]:
            scores = score_tokens(self.stage.vocabulary, states, self._labels(work))
            ends = np.cumsum([len(row.target_positions) for row in work.rows])
            return list(
                map(_score_row, work.rows, *(np.split(x.cpu().numpy(), ends) for x in scores))
            )

        return self._for_each_row(self._divide(rows, micro_rows), prompts, read)

    def pack(self, rows: Sequence[Row]) -> Microbatch:
        model = self.model
        return pack_rows(rows, model.places, self._world.device, share_prefix=model.shares_prefix)

    def _labels(self, work: Work) -> Tensor:
        labels = [row.text[row.target_positions + 1] for row in work.rows]
        return to_device(np.concatenate(labels, dtype=np.int64), self._world.device)


def _score_row(row: Row, losses: np.ndarray, best: np.ndarray) -> RowScore:
    answer = row.text[row.answer_start :]
    # Greedy decoding reproduces an answer just when each of its tokens is the likeliest in place.
    exact = bool((best[-len(answer) :] == answer).all()) if row.has_answer else None
    return RowScore(float(losses.sum(dtype=np.float64)), len(losses), exact)
