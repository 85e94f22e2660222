"""The transformer layer that every family is built from, each from its own `LayerSpec`.

Hidden states are float32, [tokens, hidden size].
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.attention.backend import BatchAttention
from megatron_ptune.backbones.layers import ColumnLinear, Norm, RowLinear
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.kernels.elementwise import activate
from megatron_ptune.specs.architecture import AttentionSpec, LayerSpec


class Layer(nn.Module):
    def __init__(self, spec: LayerSpec, number: int, hidden_size: int, runtime: Runtime) -> None:
        super().__init__()
        self.attention = SelfAttention(spec, spec.mixer, number, hidden_size, runtime)
        self.cross_attention = None
        if spec.cross_attention is not None:
            self.cross_attention = CrossAttention(
                spec, spec.cross_attention, number, hidden_size, runtime
            )
        self.mlp = Mlp(spec, hidden_size, runtime)

    def forward(self, hidden: Tensor, attention: BatchAttention) -> Tensor:
        hidden = self.attention(hidden, attention)
        if self.cross_attention is not None:
            hidden = self.cross_attention(hidden, attention)
        return self.mlp(hidden)


class Sublayer(nn.Module):
    """A branch whose output is added to the hidden states, with a norm before it or after."""

    def __init__(self, layer: LayerSpec, hidden_size: int, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.norm = Norm(layer.norm, hidden_size)
        self._is_pre_norm = layer.residual == "pre_norm"

    def _branch_inputs(self, hidden: Tensor, num_tokens: int | None = None) -> Tensor:
        if self._is_pre_norm:
            hidden = self.norm(hidden)
        return self.runtime.to_tp_region(hidden, num_tokens)

    def _add_residual(self, hidden: Tensor, branch_outputs: Tensor) -> Tensor:
        hidden = hidden + branch_outputs
        return hidden if self._is_pre_norm else self.norm(hidden)


class Attention(Sublayer):
    """The projections. What lies between them is the attention backend's work."""

    def __init__(
        self, layer: LayerSpec, spec: AttentionSpec, number: int, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__(layer, hidden_size, runtime)
        self.spec, self.number = spec, number
        query_size, key_size = spec.heads * spec.head_size, spec.key_heads * spec.head_size
        self.query = ColumnLinear(hidden_size, query_size, spec.input_bias, runtime)
        self.key_value = ColumnLinear(hidden_size, 2 * key_size, spec.input_bias, runtime)
        self.output = RowLinear(query_size, hidden_size, spec.output_bias, runtime)

    def _queries(self, inputs: Tensor) -> Tensor:
        return self.query(inputs).unflatten(1, (-1, self.spec.head_size))

    def _keys_values(self, inputs: Tensor) -> Tensor:
        return self.key_value(inputs).unflatten(1, (2, -1, self.spec.head_size))


class SelfAttention(Attention):
    def __init__(
        self, layer: LayerSpec, spec: AttentionSpec, number: int, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__(layer, spec, number, hidden_size, runtime)
        norm = spec.query_key_norm
        self.query_norm = nn.Identity() if norm is None else Norm(norm, spec.head_size)
        self.key_norm = nn.Identity() if norm is None else Norm(norm, spec.head_size)

    def forward(self, hidden: Tensor, attention: BatchAttention) -> Tensor:
        inputs = self._branch_inputs(hidden, attention.num_tokens)
        keys_values = self._keys_values(inputs)
        kept = attention.query_indices(self.number)
        if kept is not None:
            inputs = inputs.index_select(0, kept)
            hidden = self.runtime.gather_sp(hidden).index_select(0, kept)
            hidden = self.runtime.scatter_sp(hidden)
        queries = self._queries(inputs)
        # Taking keys and values apart costs a copy, so it is done only if the keys change.
        if self.spec.query_key_norm is not None or self.spec.rotary is not None:
            keys, values = keys_values.unbind(1)
            queries, keys = self.query_norm(queries), self.key_norm(keys)
            queries, keys = attention.rotate(self.number, queries, keys)
            queries = queries.to(values.dtype)
            keys_values = torch.stack([keys.to(values.dtype), values], dim=1)
        attended = attention.forward(self.number, queries, keys_values)
        return self._add_residual(hidden, self.output(attended))


class CrossAttention(Attention):
    def forward(self, hidden: Tensor, attention: BatchAttention) -> Tensor:
        kept = attention.query_indices(self.number)
        num_tokens = attention.num_tokens if kept is None else len(kept)
        queries = self._queries(self._branch_inputs(hidden, num_tokens))
        if attention.is_folded(self.number):
            attended = attention.forward_folded(self.number, queries, self._key_value_weights)
        else:
            keys_values = None if attention.source is None else self._keys_values(attention.source)
            attended = attention.forward_cross(self.number, queries, keys_values)
        return self._add_residual(hidden, self.output(attended))

    @cached_property
    def _key_value_weights(self) -> Tensor:
        """[2, heads, head size, hidden size]"""
        return self.key_value.matrix.dense().unflatten(0, (2, -1, self.spec.head_size))


class Mlp(Sublayer):
    def __init__(self, layer: LayerSpec, hidden_size: int, runtime: Runtime) -> None:
        super().__init__(layer, hidden_size, runtime)
        self.spec = spec = layer.mlp
        up_size = 2 * spec.size if spec.gated else spec.size
        self.up = ColumnLinear(hidden_size, up_size, spec.bias, runtime)
        if spec.overflows_float16 and runtime.dtype == torch.float16:
            runtime = replace(runtime, dtype=torch.float32)
        self.down = RowLinear(spec.size, hidden_size, spec.bias, runtime)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.up(self._branch_inputs(hidden))
        inner = activate(
            inner, self.spec.activation, gated=self.spec.gated, dtype=self.down.weight.dtype
        )
        return self._add_residual(hidden, self.down(inner))
