"""The transformer layer that every family is built from. States are float32 [tokens, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.layers import ColumnLinear, Norm, RowLinear
from megatron_ptune.backbones.positions import Rotation
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.batching.kv_cache import SlotMapping
from megatron_ptune.kernels.elementwise import activate
from megatron_ptune.specs.architecture import Architecture

Attend = Callable[[Tensor, Tensor, float], Tensor]


@dataclass
class Context:
    """What a layer needs to know about its microbatch."""

    attend: Attend
    tokens: int
    rotate_queries: Rotation | None = None
    rotate_keys: Rotation | None = None
    attend_to_source: Attend | None = None
    kept: Tensor | None = None
    """The tokens that go on past their keys and values; by default, all."""
    update_kv: Callable[[Tensor], Tensor] = lambda keys_values: keys_values
    """Joins the layer's new keys and values to those of the deep prompts and the cache."""
    source_cache: SlotMapping | None = None
    attend_folded: Callable[[Tensor, float], Tensor] | None = None
    """Given when the decoder has so few tokens that folding is cheaper: see CrossAttention."""


class Sublayer(nn.Module):
    """Its result is added to the states. Its norm comes before it, or after the sum."""

    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        super().__init__()
        self.norm, self.runtime, self._norms_after = (
            Norm(architecture),
            runtime,
            architecture.norms_after,
        )

    def _inputs(self, states: Tensor, count: int | None = None) -> Tensor:
        return self.runtime.to_tp_region(states if self._norms_after else self.norm(states), count)

    def _added(self, states: Tensor, result: Tensor) -> Tensor:
        return self.norm(states + result) if self._norms_after else states + result


class Attention(Sublayer):
    def __init__(self, architecture: Architecture, runtime: Runtime, layer: int) -> None:
        super().__init__(architecture, runtime)
        hidden, size = architecture.hidden_size, architecture.head_size
        width, key_width = architecture.heads * size, architecture.key_heads * size
        self.layer = layer
        self.head_size, self.scale = size, architecture.attention_scale
        self.scale *= architecture.number_in_stack(layer) if architecture.scores_grow else 1
        self.query = ColumnLinear(hidden, width, architecture.input_bias, runtime)
        self.key_value = ColumnLinear(hidden, 2 * key_width, architecture.input_bias, runtime)
        self.output = RowLinear(width, hidden, architecture.output_bias, runtime)

    def _queries(self, inputs: Tensor) -> Tensor:
        return self.query(inputs).unflatten(1, (-1, self.head_size))

    def _keys_values(self, inputs: Tensor) -> Tensor:
        return self.key_value(inputs).unflatten(1, (2, -1, self.head_size))


class SelfAttention(Attention):
    def __init__(self, architecture: Architecture, runtime: Runtime, layer: int) -> None:
        super().__init__(architecture, runtime, layer)
        normed = architecture.query_key_norm
        self.query_norm = Norm(architecture, self.head_size) if normed else nn.Identity()
        self.key_norm = Norm(architecture, self.head_size) if normed else nn.Identity()

    def forward(self, states: Tensor, context: Context) -> Tensor:
        runtime, inputs = self.runtime, self._inputs(states, context.tokens)
        keys_values = self._keys_values(inputs)
        if context.kept is not None:
            inputs = inputs.index_select(0, context.kept)
            states = runtime.scatter_sp(runtime.gather_sp(states).index_select(0, context.kept))
        queries = self._queries(inputs)
        if context.rotate_queries and context.rotate_keys:
            keys, values = keys_values.unbind(1)
            queries = context.rotate_queries(self.query_norm(queries)).to(values.dtype)
            keys = context.rotate_keys(self.key_norm(keys)).to(values.dtype)
            keys_values = torch.stack([keys, values], dim=1)
        keys_values = context.update_kv(keys_values)
        return self._added(states, self.output(context.attend(queries, keys_values, self.scale)))


class CrossAttention(Attention):
    def forward(self, states: Tensor, source: Tensor | None, context: Context) -> Tensor:
        """With a cache, `source` has only the rows that are new, and there may be none."""
        count = context.tokens if context.kept is None else len(context.kept)
        queries = self._queries(self._inputs(states, count))
        if context.attend_folded is not None:
            return self._added(states, self.output(self._folded(queries, context.attend_folded)))
        keys_values = None if source is None else self._keys_values(source)
        if context.source_cache is not None:
            keys_values = context.source_cache.update(self.layer, keys_values)
        assert keys_values is not None
        assert context.attend_to_source is not None
        attended = context.attend_to_source(queries, keys_values, self.scale)
        return self._added(states, self.output(attended))

    def _folded(self, queries: Tensor, attend: Callable[[Tensor, float], Tensor]) -> Tensor:
        """Apply the key and value weights to the few queries, not to the many source tokens.

        q·(Kx) is (Kᵀq)·x, and a mean of Vx is V times the mean of x.
        """
        to_keys, to_values = self._head_weights
        wide = torch.bmm(queries.transpose(0, 1), to_keys).transpose(0, 1)
        means = attend(wide, self.scale).transpose(0, 1)
        return torch.bmm(means, to_values.mT).transpose(0, 1).flatten(1)

    @cached_property
    def _head_weights(self) -> Tensor:
        """[2, heads, head size, hidden]"""
        return self.key_value.matrix.dense().unflatten(0, (2, -1, self.head_size))


class FeedForward(Sublayer):
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        super().__init__(architecture, runtime)
        hidden, inner, bias = architecture.hidden_size, architecture.ffn_size, architecture.ffn_bias
        self.activation, self.gated = architecture.activation, architecture.gated
        self.up = ColumnLinear(hidden, inner * (2 if self.gated else 1), bias, runtime)
        self.down = RowLinear(inner, hidden, bias, runtime)

    def forward(self, states: Tensor) -> Tensor:
        inner = activate(self.up(self._inputs(states)), self.activation, gated=self.gated)
        return self._added(states, self.down(inner))


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, runtime: Runtime, number: int) -> None:
        super().__init__()
        crosses = 0 < architecture.encoder_layers <= number
        self.attention = SelfAttention(architecture, runtime, number)
        self.cross_attention = CrossAttention(architecture, runtime, number) if crosses else None
        self.ffn = FeedForward(architecture, runtime)

    def forward(self, states: Tensor, source: Tensor | None, context: Context) -> Tensor:
        """`source` is the encoder's output, already fanned out."""
        states = self.attention(states, context)
        if self.cross_attention is not None:
            states = self.cross_attention(states, source, context)
        return self.ffn(states)
