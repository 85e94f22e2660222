"""Trying the fused kernels beside the plain ones, on a backbone's shapes, before a run."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import (
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    NormSpec,
)
from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.heads import HeadNorms, Rotation
from megatron_ptune.kernels.layer_kernels import PLAIN, LayerKernels
from megatron_ptune.kernels.norm import NormWeights
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights
from megatron_ptune.kernels.recurrence.mixing import MixerWeights, States
from megatron_ptune.kernels.transfer import to_device

_TOKENS = 5
_MIN_DRAWS = 2**14


class KernelTrial:
    """A trial, at one rank's sizes, whose methods raise if a kernel is wrong or cannot compile."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def layer(self, fused: LayerKernels, spec: LayerSpec, hidden_size: int) -> None:
        dtype, mixer, mlp = self._dtype, spec.mixer, spec.mlp

        def compare(name: str, call: Callable[..., Tensor | Sequence[Tensor]], *x: Tensor) -> None:
            found, expected = (outcome(partial(call, kernels), *x) for kernels in (fused, PLAIN))
            require_agreement(name, found, expected)

        norm = self._norm(spec.norm, hidden_size)
        hidden, branch = self._random(2, _TOKENS, hidden_size)
        compare("the norm", lambda k, x, y: k.add_norm(x, y, norm, dtype), hidden, branch.to(dtype))

        inner = self._random(_TOKENS, (1 + mlp.gated) * mlp.size).to(dtype)
        compare(
            "the activation", lambda k, x: k.activate(x, mlp.activation, mlp.gated, dtype), inner
        )

        if not isinstance(mixer, AttentionSpec):
            self.recurrent_step(fused, mixer)
            return
        heads, key_heads = mixer.heads, mixer.key_heads
        projected = self._random(_TOKENS, heads + 2 * key_heads, mixer.head_size).to(dtype)
        options = key_heads, self._head_norms(mixer), self._rotation(mixer)
        compare("the rotation", lambda k, x: k.split_heads(x, *options), projected)

    def recurrent_step(self, fused: LayerKernels, spec: DeltaNetSpec) -> None:
        """Compares the outputs and the states, with one token that must leave its state alone."""
        heads, (_, *channels) = spec.value_heads, spec.history_shape
        decay = DecayWeights(self._random(heads) - 2, self._random(heads))
        norm = self._norm(spec.output_norm, spec.value_size)
        weights = MixerWeights(spec, self._random(spec.kernel_size, *channels), decay, norm)
        width = spec.channels + heads * (spec.value_size + 2)
        projected = self._random(3, width).to(self._dtype)
        shapes = (heads, spec.key_size, spec.value_size), spec.history_shape
        held = [self._random(4, *shape) for shape in shapes]
        for states in held:
            states[0].zero_()
        slots = to_device(np.array([[3, 1, 2], [3, 0, 2]]), self._device)

        def step(kernels: LayerKernels) -> list[Tensor]:
            states = States(*(x.clone() for x in held))
            return [kernels.mix_step(projected, weights, states, *slots), *states]

        require_agreement("the recurrent step", step(fused), step(PLAIN))

    def loss(self, fused: LayerKernels, shard: LogitShard) -> None:
        # Spread so widely that the softmax weighs as much in the gradient as the label does.
        products = (8 * self._random(_TOKENS, shard.width)).to(self._dtype)
        labels = torch.linspace(0, shard.vocab_size - 1, _TOKENS, device=self._device).long()
        found, expected = (k.cross_entropy(products.clone(), labels, shard) for k in (fused, PLAIN))
        require_agreement("the loss", found, expected)

    def sampling(self, fused: LayerKernels, vocab_size: int) -> None:
        """Compares the distribution of the draws, which are not the plain path's own."""
        rows = 2 + _MIN_DRAWS // vocab_size
        generators = [torch.Generator().manual_seed(row) for row in range(rows)]
        times = fused.race_times(generators, vocab_size, self._device).flatten()
        found = (-times).exp().sort().values
        require_agreement(
            "sampling", [found], [torch.linspace(0, 1, len(times), device=self._device)]
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)

    def _norm(self, spec: NormSpec, width: int) -> NormWeights:
        bias = self._random(width) if spec.kind == "layer" else None
        return NormWeights(self._random(width), bias, spec.epsilon)

    def _head_norms(self, spec: AttentionSpec) -> HeadNorms | None:
        if spec.query_key_norm is None:
            return None
        return HeadNorms(*(self._norm(spec.query_key_norm, spec.head_size) for _ in range(2)))

    def _rotation(self, spec: AttentionSpec) -> Rotation | None:
        if spec.rotary is None:
            return None
        frequencies = self._random(int(spec.head_size * spec.rotary.fraction) // 2)
        return Rotation(frequencies, torch.arange(_TOKENS, device=self._device))
