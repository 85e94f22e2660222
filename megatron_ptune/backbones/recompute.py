"""Trading time for memory: activations that are dropped, and made again in the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ptune.backbones.blocks import Attend

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Recompute:
    granularity: Literal["full", "selective"] | None = None
    method: Literal["uniform", "block"] = "uniform"
    layers: int = 1

    def attention(self, attend: Attend) -> Attend:
        return partial(_recomputed, attend) if self.granularity == "selective" else attend

    def run(self, layers: Sequence[Step], states: Tensor, layers_before: int) -> Tensor:
        """`uniform` keeps one input for each group of layers; `block` recomputes a stage's first.

        `layers_before` is how many layers of this stage have already run.
        """
        if self.granularity != "full":
            return _in_turn(layers, states)
        if self.method == "uniform":
            size, count = self.layers, len(layers)
        else:
            size, count = 1, min(len(layers), max(0, self.layers - layers_before))
        for start in range(0, count, size):
            states = _recomputed(partial(_in_turn, layers[start : start + size]), states)
        return _in_turn(layers[count:], states)


def _in_turn(layers: Sequence[Step], states: Tensor) -> Tensor:
    for layer in layers:
        states = layer(states)
    return states


def _recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*inputs)
    # The backbone has no dropout, so there is no random state to replay.
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
