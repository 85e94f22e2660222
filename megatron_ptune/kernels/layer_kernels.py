"""The work between matmuls, as one set: PyTorch's own operators, or the fused kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import Activation
from megatron_ptune.kernels.activation import activate
from megatron_ptune.kernels.cross_entropy import LogitShard, cross_entropy
from megatron_ptune.kernels.heads import HeadNorms, Rotation, split_heads
from megatron_ptune.kernels.norm import NormWeights, add_norm
from megatron_ptune.kernels.race import RaceTimes, race_times
from megatron_ptune.kernels.recurrence.mixing import MixerWeights, States, mix_step


@dataclass(frozen=True)
class LayerKernels:
    """One set of the functions between matmuls. Those of `PLAIN` define what each does."""

    add_norm: Callable[[Tensor, Tensor | None, NormWeights, torch.dtype], tuple[Tensor, Tensor]]
    split_heads: Callable[[Tensor, int, HeadNorms | None, Rotation | None], tuple[Tensor, Tensor]]
    activate: Callable[[Tensor, Activation, bool, torch.dtype], Tensor]
    cross_entropy: Callable[[Tensor, Tensor, LogitShard], tuple[Tensor, Tensor]]
    race_times: RaceTimes
    mix_step: Callable[[Tensor, MixerWeights, States, Tensor, Tensor], Tensor]


PLAIN = LayerKernels(add_norm, split_heads, activate, cross_entropy, race_times, mix_step)
