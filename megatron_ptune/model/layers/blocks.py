"""The transformer layer that every family is built from, each from its own `LayerSpec`."""

from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import AttentionSpec, LayerSpec
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.heads import HeadNorms
from megatron_ptune.model.layers.attention import BatchAttention
from megatron_ptune.model.layers.delta_net import DeltaNet
from megatron_ptune.model.layers.feed_forward import Experts, Mlp
from megatron_ptune.model.layers.recompute import recomputed
from megatron_ptune.model.layers.sublayer import ResidualStream, Sublayer
from megatron_ptune.model.layers.tensor_parallel import ColumnLinear, Norm, RowLinear
from megatron_ptune.model.runtime import Runtime


class Layer(nn.Module):
    """One layer: a mixer, any cross-attention, and an MLP or experts."""

    def __init__(self, spec: LayerSpec, number: int, hidden_size: int, runtime: Runtime) -> None:
        super().__init__()
        self.attention: SelfAttention | DeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.attention = SelfAttention(spec, spec.mixer, number, hidden_size, runtime)
        else:
            self.attention = DeltaNet(spec, spec.mixer, number, hidden_size, runtime)
        self.cross_attention = None
        if spec.cross_attention is not None:
            self.cross_attention = CrossAttention(
                spec, spec.cross_attention, number, hidden_size, runtime
            )
        self.mlp = (Mlp if spec.mlp.experts is None else Experts)(spec, hidden_size, runtime)
        self._is_parallel = spec.residual == "parallel"

    def forward(self, stream: ResidualStream, attention: BatchAttention) -> ResidualStream:
        stream = self.attention(stream, attention)
        if self._is_parallel:
            beside = self.mlp(ResidualStream(stream.hidden), attention.adapters)
            return ResidualStream(stream.total(), beside.branch)
        if self.cross_attention is not None:
            stream = self.cross_attention(stream, attention)
        return self.mlp(stream, attention.adapters)


class Attention(Sublayer):
    """An attention sublayer's projections. What lies between them is the backend's work."""

    def _shares(self, spec: AttentionSpec) -> tuple[Share, Share]:
        """This rank's features of the queries, and of the keys or the values."""
        group = self.runtime.world.tensor
        split = spec.split(group.size)
        queries, keys = split.queries(group.rank), split.keys(group.rank)
        return queries.times(spec.head_size), keys.times(spec.head_size)

    def _attend(self, inputs: Tensor, attention: BatchAttention) -> Tensor:
        # The kernels keep no scores, so what there is to spare is queries, keys and values.
        if self.runtime.recompute.granularity == "selective":
            return recomputed(self._project_and_attend, inputs, attention)
        return self._project_and_attend(inputs, attention)

    def _project_and_attend(self, inputs: Tensor, attention: BatchAttention) -> Tensor:
        raise NotImplementedError


class SelfAttention(Attention):
    """The self-attention sublayer."""

    def __init__(
        self, layer: LayerSpec, spec: AttentionSpec, number: int, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__(layer, hidden_size, runtime, has_norm=layer.has_mixer_norm)
        self.spec, self.number = spec, number
        queries, keys = self._shares(spec)
        self._key_heads = keys.size // spec.head_size
        shares = [queries, keys, keys] + [queries] * spec.output_gate
        self.query_key_value = ColumnLinear(hidden_size, shares, spec.input_bias, runtime)
        self.output = RowLinear(queries, hidden_size, spec.output_bias, runtime)
        if spec.query_key_norm is not None:
            self.query_norm = Norm(spec.query_key_norm, spec.head_size)
            self.key_norm = Norm(spec.query_key_norm, spec.head_size)

    def forward(self, stream: ResidualStream, attention: BatchAttention) -> ResidualStream:
        hidden, inputs = self._branch_off(stream, attention.num_tokens)
        kept = attention.query_indices(self.number)
        if kept is not None:
            hidden = self._only(hidden, kept)
        mixed = self._attend(inputs, attention)
        return self._rejoin(hidden, self.output(mixed, attention.adapters))

    def _project_and_attend(self, inputs: Tensor, attention: BatchAttention) -> Tensor:
        projected, gates = self.query_key_value(inputs, attention.adapters), None
        if self.spec.output_gate:
            projected, gates = projected.tensor_split([-self.query_key_value.shares[-1].size], 1)
        queries, keys_values = self.runtime.kernels.split_heads(
            projected.unflatten(1, (-1, self.spec.head_size)),
            self._key_heads,
            self._head_norms(),
            attention.rotation(self.number),
        )
        kept = attention.query_indices(self.number)
        if kept is not None:
            queries = queries.index_select(0, kept)
        outputs = attention.forward(self.number, queries, keys_values)
        if gates is None:
            return outputs
        return outputs * (gates if kept is None else gates.index_select(0, kept)).sigmoid()

    def center_keys(self) -> None:
        """Sets the keys' bias as `AttentionSpec.centers_keys` says, once weights are loaded."""
        assert self.norm is not None
        spec, linear = self.spec, self.query_key_value
        rotated = 0 if spec.rotary is None else int(spec.head_size * spec.rotary.fraction)
        sizes = [share.size for share in linear.shares]
        bias = linear.bias.split(sizes)[1].view(-1, spec.head_size)
        weight = linear.matrix.dense().split(sizes)[1].float()
        from_norm = (weight @ self.norm.bias).view_as(bias)
        bias[:, rotated:] = -from_norm[:, rotated:]

    def _head_norms(self) -> HeadNorms | None:
        if self.spec.query_key_norm is None:
            return None
        return HeadNorms(self.query_norm.weights, self.key_norm.weights)


class CrossAttention(Attention):
    """A decoder's attention over the encoder's output."""

    def __init__(
        self, layer: LayerSpec, spec: AttentionSpec, number: int, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__(layer, hidden_size, runtime)
        self.spec, self.number = spec, number
        queries, keys = self._shares(spec)
        self.query = ColumnLinear(hidden_size, [queries], spec.input_bias, runtime)
        self.key_value = ColumnLinear(hidden_size, [keys, keys], spec.input_bias, runtime)
        self.key_value.may_be_fp8 = False  # as stored FP8 tasks were tuned
        self.output = RowLinear(queries, hidden_size, spec.output_bias, runtime)

    def forward(self, stream: ResidualStream, attention: BatchAttention) -> ResidualStream:
        kept = attention.query_indices(self.number)
        num_tokens = attention.num_tokens if kept is None else len(kept)
        hidden, inputs = self._branch_off(stream, num_tokens)
        mixed = self._attend(inputs, attention)
        return self._rejoin(hidden, self.output(mixed, attention.adapters))

    def _project_and_attend(self, inputs: Tensor, attention: BatchAttention) -> Tensor:
        queries = self.query(inputs, attention.adapters).unflatten(1, (-1, self.spec.head_size))
        keys_values = None
        if attention.encoded is not None:
            projected = self.key_value(attention.encoded, attention.adapters)
            keys_values = projected.unflatten(1, (2, -1, self.spec.head_size))
        return attention.forward_cross(self.number, queries, keys_values)
