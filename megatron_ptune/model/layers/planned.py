"""Our linears, experts and attention, in the places of transformers' own in its layers.

Under TP, the gradient of a tensor that every rank holds is kept as one term on each, and the terms
are summed only where the forward pass sums. So whatever transformers computes between two linears
needs no exchange, and a layer has no more exchanges than one of our own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import AttentionSpec, MlpSpec
from megatron_ptune.config.specs.generic import ExpertsForm, LinearSpec
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.dispatch import Dispatch
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.layers.attention import BatchAttention
from megatron_ptune.model.layers.tensor_parallel import ColumnLinear, ExpertLinear, RowLinear
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.megatron_core import tensor_parallel
from megatron_ptune.pretrained.transformers_model import attending_with

_adapters: ContextVar[BatchAdapters | None] = ContextVar("adapters")


@contextmanager
def computing(
    layer: int, spec: AttentionSpec, attention: BatchAttention, runtime: Runtime
) -> Iterator[None]:
    """Gives a layer's modules their microbatch, which transformers' code does not hand on."""
    token = _adapters.set(attention.adapters)
    try:
        with attending_with(partial(_attend, layer, spec, attention, runtime)):
            yield
    finally:
        _adapters.reset(token)


def summing_gradient(states: Tensor, runtime: Runtime) -> Tensor:
    """Returns the same states, whose gradient's terms are summed over TP."""
    group = runtime.world.tensor
    if group.size > 1 and states.requires_grad:
        # On a copy, since a residual branch is given the very same tensor.
        states.register_hook(lambda x: group.all_reduce_(x.contiguous().clone()))
    return states


class PlannedLinear(nn.Module):
    """A frozen linear that is divided as the model's plan says, and takes adapters."""

    def __init__(self, spec: LinearSpec, has_bias: bool, widens: bool, runtime: Runtime) -> None:
        """With `widens`, its outputs are in float32, as all else in transformers' layers is."""
        super().__init__()
        self._runtime, self._widens = runtime, widens
        self._split = spec.split if runtime.world.tensor.size > 1 else None
        self.inputs, self.outputs = Share.even(spec.inputs, 0, 1), Share.even(spec.outputs, 0, 1)
        self.linear: ColumnLinear | RowLinear
        if spec.splits_inputs:
            self.inputs = runtime.share_of(spec.inputs)
            self.linear = RowLinear(self.inputs, spec.outputs, has_bias, runtime)
        else:
            self.outputs = runtime.share_of(spec.outputs) if spec.split else self.outputs
            self.linear = ColumnLinear(spec.inputs, [self.outputs], has_bias, runtime)

    def forward(self, inputs: Tensor) -> Tensor:
        runtime, tokens = self._runtime, inputs.reshape(-1, inputs.shape[-1])
        if self._split == "scattered":
            tokens = _own(tokens, self.inputs).contiguous()
        outputs = self.linear(tokens.to(runtime.dtype), _adapters.get())
        if self._split == "gathered":
            outputs = _gathered(outputs, runtime)
        elif self._split in ("row", "scattered"):
            outputs = summing_gradient(outputs, runtime)
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[1])
        return outputs.float() if self._widens else outputs


class PlannedExperts(nn.Module):
    """Stacked experts, of each of which every TP rank has a slice. The activation is theirs."""

    def __init__(self, theirs: Any, spec: MlpSpec, form: ExpertsForm, runtime: Runtime) -> None:
        super().__init__()
        assert spec.experts is not None
        self._runtime, self._first_bias = runtime, f"{form.first}_bias"
        self._activate = theirs._apply_gate if spec.gated else theirs.act_fn.forward
        self.units = runtime.share_of(spec.size)
        takes_turns = spec.gated and len(form.parts) == 1
        self.parts = [self.units.times(2)] if takes_turns else [self.units] * len(form.parts)
        self.width = theirs.down_proj.shape[2 if form.is_transposed else 1]
        self.up = ExpertLinear(spec.experts.count, self.parts, self.width, 0, runtime)
        self.down = ExpertLinear(spec.experts.count, [self.units], self.width, 1, runtime)
        for name in (self._first_bias, "down_proj_bias"):
            self.register_parameter(name, getattr(theirs, name) if theirs.has_bias else None)

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        runtime, dispatch = self._runtime, Dispatch(chosen, self.up.experts)
        inner = self.up.matrix(dispatch.spread(states.to(runtime.dtype)), dispatch.ends)
        if (bias := getattr(self, self._first_bias)) is not None:
            by_part = zip(bias.chunk(len(self.parts), dim=1), self.parts, strict=True)
            own = torch.cat([_own(part, share) for part, share in by_part], dim=1)
            inner = inner + own.to(inner.dtype)[chosen.flatten()[dispatch.order]]
        inner = self._activate(inner) * weights.flatten().index_select(0, dispatch.order)[:, None]
        summed = dispatch.summed(self.down.matrix(inner.to(runtime.dtype), dispatch.ends))
        summed = summing_gradient(runtime.from_tp_region(summed), runtime).float()
        if isinstance(bias := self.down_proj_bias, Tensor):
            by_expert = summed.new_zeros(len(summed), len(bias))
            summed = summed.addmm(by_expert.scatter(1, chosen, weights.float()), bias)
        return summed


def _attend(
    layer: int,
    spec: AttentionSpec,
    attention: BatchAttention,
    runtime: Runtime,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, on tensors of [1, heads, tokens, head size].

    Each TP rank attends with its own heads, even where the plan has given it all of them.
    """
    group, value_size = runtime.world.tensor, value.shape[3]
    queries, keys, values = (_padded(x[0].transpose(0, 1), spec) for x in (query, key, value))
    keys_values, split = torch.stack([keys, values], dim=1), spec.split(group.size)
    has_all = group.size > 1 and queries.shape[1] == spec.heads
    if has_all:
        queries = _own(queries, split.queries(group.rank))
        keys_values = _own(keys_values, split.keys(group.rank), dim=2)
    sinks = None if s_aux is None else _own(s_aux, split.queries(group.rank), dim=0)
    queries, keys_values = (x.to(runtime.dtype).contiguous() for x in (queries, keys_values))
    outputs = attention.forward(layer, queries, keys_values, sinks)
    if has_all:
        outputs = _gathered(outputs, runtime)
    outputs = outputs.view(1, len(outputs), -1, spec.head_size)
    return outputs[..., :value_size].contiguous(), None


def _padded(heads: Tensor, spec: AttentionSpec) -> Tensor:
    """Latent attention's values are shorter than its keys, and the kernels take one size."""
    spare = spec.head_size - heads.shape[2]
    return F.pad(heads, (0, spare)) if spare else heads


def _own(whole: Tensor, share: Share, dim: int = 1) -> Tensor:
    return whole.narrow(dim, share.span.start, len(share.span))


def _gathered(own: Tensor, runtime: Runtime) -> Tensor:
    group = runtime.world.tensor.handle
    return tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(own, group)
