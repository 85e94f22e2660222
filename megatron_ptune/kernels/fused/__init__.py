"""Triton kernels for a GPU. Only this package imports Triton, and only a GPU's run imports it.

Whatever varies from one microbatch to the next is in the grid or in a tensor, never in an integer
argument, so each kernel is compiled once for a backbone.
"""

import os

from megatron_ptune.kernels.fused.triton_activation import activate
from megatron_ptune.kernels.fused.triton_attention import TritonAttention
from megatron_ptune.kernels.fused.triton_cross_entropy import cross_entropy
from megatron_ptune.kernels.fused.triton_heads import split_heads
from megatron_ptune.kernels.fused.triton_mixing import mix_step
from megatron_ptune.kernels.fused.triton_norm import add_norm
from megatron_ptune.kernels.fused.triton_race import race_times
from megatron_ptune.kernels.layer_kernels import LayerKernels

__all__ = ["FUSED", "TritonAttention"]

# Multiply-adds are fused by default, but Triton 3.9 warns unless it is told so.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

FUSED = LayerKernels(add_norm, split_heads, activate, cross_entropy, race_times, mix_step)
