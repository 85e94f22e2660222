"""What an objective is given on the last stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.rows import Row
from megatron_ptune.kernels.loss import (
    score_divergences,
    score_tokens,
    token_divergences,
    token_losses,
)
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.layers.sentence_layers import pool
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.stage import Stage


@dataclass(frozen=True)
class Outputs:
    """The final states of those rows of a microbatch that have one objective."""

    indices: Sequence[int]
    """The rows' places in the global batch."""
    rows: Sequence[Row]
    states: Tensor
    """[outputs, hidden], sequence after sequence."""
    counts: Sequence[Sequence[int]]
    """For each row, the outputs of each of its sequences."""
    tasks: Mapping[str, TaskSpec]
    prompts: Parts
    stage: Stage

    def by_row(self) -> list[Tensor]:
        return list(self.states.split([sum(counts) for counts in self.counts]))

    def mean_pooled(self) -> list[Tensor]:
        """Return the mean of each sequence's states: for each row, [sequences, hidden]."""
        return self.pooled([["mean"]] * len(self.rows))

    def pooled(self, modes_by_row: Sequence[Sequence[str]]) -> list[Tensor]:
        """Return each sequence's pooled states: for each row, [sequences, modes × hidden]."""
        by_row = []
        for states, counts, modes in zip(self.by_row(), self.counts, modes_by_row, strict=True):
            vectors = [pool(x, mode) for x in states.split(list(counts)) for mode in modes]
            by_row.append(torch.stack(vectors).view(len(counts), -1))
        return by_row

    def token_losses(self, labels: NDArray[np.int64]) -> Tensor:
        """The cross-entropy of each output under the backbone's own head."""
        return token_losses(self.stage.vocabulary, self.states, self.to_device(labels))

    def score_tokens(self, labels: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each output's cross-entropy, without gradients, and its likeliest token."""
        losses, best = score_tokens(self.stage.vocabulary, self.states, self.to_device(labels))
        return losses.cpu().numpy(), best.cpu().numpy()

    def divergences(self, targets: NDArray[np.uint8]) -> Tensor:
        """Each output's KL divergence from a target, which is the bytes of another final state."""
        return token_divergences(self.stage.vocabulary, self.states, self._as_states(targets))

    def score_divergences(self, targets: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each output's KL divergence, and whether its top token is its target's."""
        results = score_divergences(self.stage.vocabulary, self.states, self._as_states(targets))
        return results[0].cpu().numpy(), results[1].cpu().numpy()

    def _as_states(self, targets: NDArray[np.uint8]) -> Tensor:
        return self.to_device(targets).view(self.states.dtype)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return to_device(array, self.states.device)
