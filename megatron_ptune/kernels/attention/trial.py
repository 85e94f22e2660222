"""Trying an attention kernel beside the plain one, on a backbone's shapes, before a run."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, GpuKernel
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan, Segment
from megatron_ptune.kernels.attention.tiled import TiledAttention
from megatron_ptune.kernels.transfer import to_device

_DEEP_KEYS = 4
_PADDING = 5
# On a GPU, enough blocks of keys to fill a loop's pipeline, and a prefix worth attending apart.
_GPU_LENGTHS = 600, (330, 3, 5, 9)
_INTERPRETER_LENGTHS = 70, (80, 3)
# Short enough to hide some keys of those rows. A GPU's still leaves blocks that need no mask.
_GPU_WINDOW, _INTERPRETER_WINDOW = 500, 70


class AttentionTrial:
    """A trial on rows behind a deep prompt and a shared prefix, in training and in decoding."""

    def __init__(
        self, pattern: AttentionPattern, scale: float, max_distance: int, device: torch.device
    ) -> None:
        self._pattern, self._scale, self._device = pattern, scale, device
        self._generator = torch.Generator().manual_seed(0)
        self._bias = None
        if pattern.bias_factor is not None:
            self._bias = self._random(pattern.heads, 2 * max_distance + 1)

    def run(self, kernel: type[GpuKernel]) -> None:
        """Raises if the kernel is wrong on any plan that it supports, or cannot be compiled."""
        window = self._pattern.window
        widest = _INTERPRETER_WINDOW if self._device.type == "cpu" else _GPU_WINDOW
        pattern = replace(self._pattern, window=window and min(window, widest))
        for global_keys in (0, _DEEP_KEYS) if window else (0,):
            segments = self._segments(global_keys)
            self._compare_training(kernel, pattern, AttentionPlan(segments, self._device))
            self._compare_decoding(kernel, pattern, segments)
        if not kernel.takes_any_plan:  # it has other ways within a window, and for a single row
            for segments in (self._segments(0), self._segments(0)[:2]):
                self._compare_training(kernel, self._pattern, AttentionPlan(segments, self._device))

    def _compare_training(
        self, kind: type[GpuKernel], pattern: AttentionPattern, plan: AttentionPlan
    ) -> None:
        """Compares outputs and gradients, with padding as in a CUDA graph."""
        kernel = kind.of(plan, pattern, self._bias, padding=_PADDING)
        if kernel is None:
            return

        def padded(queries: Tensor, keys_values: Tensor) -> Tensor:
            longer = F.pad(queries, (0, 0, 0, 0, 0, _PADDING))
            return kernel(longer, keys_values, self._scale)[: len(queries)]

        inputs = self._inputs(plan.num_queries, _DEEP_KEYS + plan.num_queries)
        plain = partial(TiledAttention(plan, pattern.masking(self._bias)), scale=self._scale)
        require_agreement("attention", outcome(padded, *inputs), outcome(plain, *inputs))

    def _compare_decoding(
        self, kind: type[GpuKernel], pattern: AttentionPattern, rows: list[Segment]
    ) -> None:
        lengths = np.array([len(row.keys) for row in rows])
        table = np.stack([np.resize(row.keys, lengths.max()) for row in rows])
        global_keys = np.array([row.global_keys for row in rows])
        on_device = to_device(table, self._device)
        plan = DecodePlan(table, on_device, np.arange(len(rows)), lengths, global_keys)
        if kernel := kind.of(plan, pattern, self._bias):
            inputs = self._inputs(len(rows), int(table.max()) + 1)
            plain = TiledAttention(plan.as_segments(), pattern.masking(self._bias))
            found, expected = (x(*inputs, self._scale) for x in (kernel, plain))
            require_agreement("decoding's attention", [found], [expected])

    def _segments(self, global_keys: int) -> list[Segment]:
        is_interpreted = self._device.type == "cpu"
        prefix_length, row_lengths = _INTERPRETER_LENGTHS if is_interpreted else _GPU_LENGTHS
        prefix = np.arange(prefix_length)
        computed = prefix[_DEEP_KEYS:]
        segments = [Segment(computed - _DEEP_KEYS, computed, prefix, global_keys)]
        count = len(computed)
        for length in row_lengths:
            own = np.arange(count, count := count + length)
            positions, keys = len(prefix) + np.arange(length), np.append(prefix, own + _DEEP_KEYS)
            segments.append(Segment(own, positions, keys, global_keys))
        return segments

    def _inputs(self, num_queries: int, num_keys: int) -> tuple[Tensor, Tensor]:
        """Queries, and keys and values, whose scores have a variance of one."""
        pattern, size = self._pattern, self._pattern.head_size
        queries = self._random(num_queries, pattern.heads, size) / (self._scale * size**0.5)
        keys_values = self._random(num_keys, 2, pattern.key_heads, size)
        return queries.to(pattern.dtype), keys_values.to(pattern.dtype)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)
