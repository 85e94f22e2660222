"""Our linears, experts and attention, in the places of transformers' own in its layers.

Under TP, the gradient of a tensor that every rank holds is kept as one term on each, and the terms
are summed only where the forward pass sums. So whatever transformers computes between two linears
needs no exchange, and a layer has no more exchanges than one of our own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import AttentionSpec, MlpSpec
from megatron_ptune.config.specs.generic import ExpertsForm, LayerTable, LinearSpec
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.dispatch import Dispatch
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.layers.attention import BatchAttention
from megatron_ptune.model.layers.tensor_parallel import ColumnLinear, ExpertLinear, RowLinear
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.megatron_core import tensor_parallel
from megatron_ptune.pretrained.transformers_model import attending_with


class _LayerCall(NamedTuple):
    adapters: BatchAdapters | None
    waiting: dict[str, Tensor]
    """The outputs of stacked linears that are yet to be called, by their paths."""


_call: ContextVar[_LayerCall] = ContextVar("call")


@contextmanager
def computing(
    layer: int, spec: AttentionSpec, attention: BatchAttention, runtime: Runtime
) -> Iterator[None]:
    """Gives a layer's modules their microbatch, which transformers' code does not hand on."""
    token = _call.set(_LayerCall(attention.adapters, {}))
    try:
        with attending_with(partial(_attend, layer, spec, attention, runtime)):
            yield
    finally:
        _call.reset(token)


def summing_gradient(states: Tensor, runtime: Runtime) -> Tensor:
    """Returns the same states, whose gradient's terms are summed over TP."""
    group = runtime.world.tensor
    if group.size > 1 and states.requires_grad:
        # On a copy, since a residual branch is given the very same tensor.
        states.register_hook(lambda x: group.all_reduce_(x.contiguous().clone()))
    return states


class PlannedLinear(nn.Module):
    """A frozen linear that is divided as the model's plan says, and takes adapters.

    It stands for the first of a stack's modules, and leaves the others' outputs to `StackedPart`s.
    """

    def __init__(self, spec: LinearSpec, widens: bool, runtime: Runtime) -> None:
        """With `widens`, its outputs are in float32, as all else in transformers' layers is."""
        super().__init__()
        self.spec, self._runtime = spec, runtime
        self._widens = widens and runtime.dtype != torch.float32
        self._split = spec.split if runtime.world.tensor.size > 1 else None
        self.inputs = Share.even(spec.inputs, 0, 1)
        self.outputs = [Share.even(size, 0, 1) for size in spec.outputs]
        self.linear: ColumnLinear | RowLinear
        if spec.splits_inputs:
            self.inputs = runtime.share_of(spec.inputs)
            self.linear = RowLinear(self.inputs, sum(spec.outputs), spec.has_bias, runtime)
        else:
            self.outputs = list(map(runtime.share_of, spec.outputs)) if spec.split else self.outputs
            self.linear = ColumnLinear(spec.inputs, self.outputs, spec.has_bias, runtime)
        self._sizes = [share.size for share in self.outputs]

    def forward(self, inputs: Tensor) -> Tensor:
        runtime, call, tokens = self._runtime, _call.get(), inputs.flatten(0, -2)
        if self._split == "scattered":
            tokens = _own(tokens, self.inputs).contiguous()
        if runtime.dtype != tokens.dtype:
            tokens = tokens.to(runtime.dtype)
        outputs = self.linear(tokens, call.adapters)
        if self._split in ("row", "scattered"):
            outputs = summing_gradient(outputs, runtime)
        if self._widens:
            outputs = outputs.float()
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[1])
        if len(self._sizes) == 1 and self._split != "gathered":
            return outputs
        for path, part in zip(
            self.spec.paths, outputs.split_with_sizes(self._sizes, -1), strict=True
        ):
            part = part.contiguous()
            call.waiting[path] = _gathered(part, runtime) if self._split == "gathered" else part
        return call.waiting.pop(self.spec.paths[0])


class StackedPart(nn.Module):
    """A linear whose outputs a `PlannedLinear` has just made, from the same inputs."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def forward(self, _: Tensor) -> Tensor:
        return _call.get().waiting.pop(self._path)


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
    group, size, value_size = runtime.world.tensor, spec.head_size, value.shape[3]
    if key.shape[3] != value_size:  # as in latent attention, and the kernels take one size
        query, key, value = (F.pad(x, (0, size - x.shape[3])) for x in (query, key, value))
    queries, keys_values = query[0].transpose(0, 1), torch.cat([key, value]).permute(2, 0, 1, 3)
    has_all = group.size > 1 and queries.shape[1] == spec.heads
    if has_all:
        queries = group.shard(queries, 1)
        keys_values = _own(keys_values, spec.split(group.size).keys(group.rank), dim=2)
    sinks = None if s_aux is None else group.shard(s_aux, 0)
    queries, keys_values = (x.to(runtime.dtype).contiguous() for x in (queries, keys_values))
    outputs = attention.forward(layer, queries, keys_values, sinks)
    if has_all:
        outputs = _gathered(outputs, runtime)
    outputs = outputs.view(1, -1, outputs.shape[1] // size, size).to(query.dtype)
    return outputs if value_size == size else outputs[..., :value_size].contiguous(), None


def _own(whole: Tensor, share: Share, dim: int = 1) -> Tensor:
    return whole.narrow(dim, share.span.start, len(share.span))


def _gathered(own: Tensor, runtime: Runtime) -> Tensor:
    group = runtime.world.tensor.handle
    return tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(own, group)


def split_table(module: Any, table: LayerTable, layers: range, runtime: Runtime) -> None:
    """Has an embedding hold only this rank's share of its stage's layers' columns.

    It gives zeros for the other layers. The proof at load shows that this stage reads none of them.
    """
    group, whole = runtime.world.tensor, module.embedding_dim
    columns = range(whole)[layers.start * table.layer_width : layers.stop * table.layer_width]
    even = runtime.share_of(len(columns))
    share = Share(whole, columns[even.span.start : even.span.stop], even.size)
    module.split_dims, module.shares = {"weight": 1}, [share]
    module.weight = nn.Parameter(torch.empty(table.tokens, share.size, dtype=runtime.dtype))

    def forward(ids: Tensor) -> Tensor:
        own = type(module).forward(module, ids)[..., : len(share.span)]
        stage = group.all_reduce_(F.pad(own, (even.span.start, len(columns) - even.span.stop)))
        return F.pad(stage, (columns.start, whole - columns.stop))

    module.forward = forward
