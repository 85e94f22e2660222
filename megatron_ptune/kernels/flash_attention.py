"""Attention with no padding and no mask, through PyTorch's variable-length FlashAttention.

It needs a GPU and half precision, and takes no bias. `PaddedAttention` does the rest.
"""

from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megatron_ptune.kernels.padded_attention import AttentionPlan, PaddedAttention, Segment
from megatron_ptune.kernels.transfer import to_device

_GROUPS_KEY_HEADS = "enable_gqa" in signature(varlen_attn).parameters  # from PyTorch 2.12
_TRIAL_TOLERANCE = 0.05


def can_flash(plan: AttentionPlan, *, causal: bool) -> bool:
    """The kernel takes a causal segment's queries to be its last tokens."""
    if not causal:
        return True
    return all(
        segment.positions[0] == len(segment.keys) - len(segment.queries)
        for segment in plan.segments
    )


class FlashAttention:
    """Called as `PaddedAttention` is. A shared prefix's keys are gathered for each of its rows."""

    def __init__(self, plan: AttentionPlan, *, causal: bool, window: int | None = None) -> None:
        segments, device = plan.segments, plan.device
        query_counts = [len(segment.queries) for segment in segments]
        key_counts = [len(segment.keys) for segment in segments]
        self._bounds = [_bounds(query_counts, device), _bounds(key_counts, device)]
        self._longest = [max(query_counts), max(key_counts)]
        self._keys = to_device(np.concatenate([segment.keys for segment in segments]), device)
        self._window = (-1 if window is None else window - 1, 0 if causal else -1)

    def __call__(self, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        if keys_values.requires_grad:  # so that a shared key's gradients are added in float32
            keys_values = keys_values.float()
        gathered = keys_values.index_select(0, self._keys).to(queries.dtype)
        group = queries.shape[1] // gathered.shape[2]
        options: dict[str, Any] = {}
        if group > 1 and _GROUPS_KEY_HEADS:
            options["enable_gqa"] = True
        elif group > 1:
            gathered = gathered.repeat_interleave(group, dim=2)
        arguments: list[Any] = [queries, *gathered.unbind(1), *self._bounds, *self._longest]
        output = varlen_attn(*arguments, scale=scale, window_size=self._window, **options)
        assert isinstance(output, Tensor)
        return output.flatten(1)


def _bounds(counts: list[int], device: torch.device) -> Tensor:
    """Where each segment starts, and where the last one ends."""
    return to_device(np.cumsum([0, *counts], dtype=np.int32), device)


def flash_works(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], window: int | None
) -> bool:
    """Whether it runs on these heads (count, key heads, size), and agrees with the padded form.

    Which GPUs and head sizes the kernel takes varies with PyTorch's release, so we try it.
    """
    count, key_heads, size = heads
    places = np.arange(9)
    prefix = Segment(places[:4], places[:4], places[:4])
    rows = [
        Segment(row, 4 + np.arange(len(row)), np.append(prefix.keys, row))
        for row in (places[4:7], places[7:])
    ]
    plan = AttentionPlan([prefix, *rows], device)
    if window is not None:
        window = 3  # short enough to hide some keys of these rows
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in ((9, count, size), (9, 2, key_heads, size))
    ]

    @torch.enable_grad()
    def outcome(attend: FlashAttention | PaddedAttention) -> Tensor:
        output = attend(inputs[0], inputs[1], size**-0.5)
        gradients = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([x.flatten().float() for x in (output, *gradients)])

    expected = outcome(PaddedAttention(plan, dtype, causal=True, window=window))
    try:
        found = outcome(FlashAttention(plan, causal=True, window=window))
    except (RuntimeError, TypeError, ValueError):
        return False
    return bool((found - expected).norm() < _TRIAL_TOLERANCE * expected.norm())
