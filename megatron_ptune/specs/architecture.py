"""What a backbone computes, layer by layer, whichever family it comes from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from megatron_ptune.specs.sharding import HeadSplit

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared", "silu"]


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"]
    epsilon: float
    zero_centered: bool = False
    """Its checkpoint holds the weight less one."""


@dataclass(frozen=True)
class LearnedPositions:
    """A table of `max_positions` vectors, added to the input."""

    first: int = 0
    """RoBERTa's table starts with rows that no position has."""
    token_types: int = 0
    """The rows of BERT's second table, which is added too."""
    norm: NormSpec | None = None
    """Applied to the sum."""


@dataclass(frozen=True)
class RelativePositions:
    """T5's learned bias on attention scores, by bucket of distance. Each stack has one table."""

    buckets: int
    max_distance: int


@dataclass(frozen=True)
class RotarySpec:
    theta: float
    factor: float = 1.0
    """How much positions are compressed."""
    wavelengths: tuple[float, float] | None = None
    """Llama 3 compresses waves longer than the second fully, and shorter than the first not."""
    fraction: float = 1.0
    """How much of each head is rotated, from its start."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    key_heads: int
    head_size: int
    scale: float
    """Of the scores."""
    causal: bool
    window: int | None = None
    """How many keys a query sees, its own included."""
    rotary: RotarySpec | None = None
    relative_bias_factor: float | None = None
    """The multiple of the `RelativePositions` bias that is added to the scores."""
    query_key_norm: NormSpec | None = None
    """Over each head, before any rotation."""
    input_bias: bool = False
    """On queries, keys and values."""
    output_bias: bool = False

    def __post_init__(self) -> None:
        if self.window is not None and not self.causal:
            raise ValueError("a window is implemented only for causal attention")

    @property
    def head_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_heads, self.head_size

    def split(self, ranks: int) -> HeadSplit:
        return HeadSplit(self.heads, self.key_heads, ranks)

    def per_rank(self, ranks: int) -> "AttentionSpec":
        """With the heads that each of that many TP ranks computes."""
        split = self.split(ranks)
        return replace(self, heads=split.queries(0).size, key_heads=split.keys(0).size)

    def parameters(self, hidden_size: int) -> int:
        return 2 * (self.heads + self.key_heads) * self.head_size * hidden_size


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    size: int
    activation: Activation
    gated: bool = False
    bias: bool = False
    overflows_float16: bool = False
    """In float16, the activation and the last projection are then kept in float32."""

    def parameters(self, hidden_size: int) -> int:
        matrices = 3 if self.gated else 2
        return matrices * self.size * hidden_size


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: AttentionSpec
    """How tokens exchange information."""
    cross_attention: AttentionSpec | None = None
    """Over the encoder's output."""
    mlp: MlpSpec
    norm: NormSpec
    """Each sublayer has one."""
    residual: Literal["pre_norm", "post_norm"] = "pre_norm"
    """`x + f(norm(x))`, or `norm(x + f(x))`."""

    def __post_init__(self) -> None:
        cross = self.cross_attention
        if cross is None:
            return
        if cross.causal or cross.rotary or cross.relative_bias_factor or cross.query_key_norm:
            raise ValueError("cross-attention is implemented without positions or query/key norm")

    def per_rank(self, ranks: int) -> "LayerSpec":
        """With the heads and the feed-forward units of one of that many TP ranks."""
        return replace(
            self,
            mixer=self.mixer.per_rank(ranks),
            cross_attention=self.cross_attention and self.cross_attention.per_rank(ranks),
            mlp=replace(self.mlp, size=self.mlp.size // ranks),
        )

    def parameters(self, hidden_size: int) -> int:
        sublayers = (self.mixer, self.cross_attention, self.mlp)
        return sum(part.parameters(hidden_size) for part in sublayers if part is not None)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    """The model type under which its weight map is registered."""
    kind: Literal["decoder", "encoder", "encoder_decoder"]
    """An `encoder` such as BERT has one stack, which runs in a decoder's place, and no head."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    """Numbered through the encoder and on through the decoder."""
    final_norm: NormSpec | None
    """At the end of each stack."""
    max_positions: int
    positions: LearnedPositions | RelativePositions | None
    """The position tables that a stack's layers share. Rotary positions need none."""
    tied_head: bool
    head_scale: float = 1.0
    head_bias: bool = False
    decoder_start: int | None = None
    """The token that T5's decoder starts with. None for the tokenizer's BOS."""

    def __post_init__(self) -> None:
        # Deep prompts and the KV cache have one shape for all layers.
        if len({layer.mixer.head_shape for layer in self.layers}) != 1:
            raise ValueError("all layers must have the same heads, key heads and head size")

    @property
    def heads(self) -> int:
        return self.layers[0].mixer.heads

    @property
    def key_heads(self) -> int:
        return self.layers[0].mixer.key_heads

    @property
    def head_size(self) -> int:
        return self.layers[0].mixer.head_size

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def encoder_layers(self) -> int:
        """Those of an encoder that feeds a decoder."""
        if not self.has_encoder:
            return 0
        return sum(layer.cross_attention is None for layer in self.layers)

    @property
    def decoder_layers(self) -> int:
        return self.num_layers - self.encoder_layers

    @property
    def has_encoder(self) -> bool:
        return self.kind == "encoder_decoder"

    @property
    def generates(self) -> bool:
        return self.kind != "encoder"

    @property
    def parameters(self) -> int:
        """Those that take part in matmuls: the layers' and the head's."""
        layers = sum(layer.parameters(self.hidden_size) for layer in self.layers)
        head = self.vocab_size * self.hidden_size if self.generates else 0
        return layers + head

    def head_split(self, ranks: int) -> HeadSplit:
        return self.layers[0].mixer.split(ranks)

    def per_rank(self, ranks: int) -> "Architecture":
        """With the layers as one of that many TP ranks has them."""
        return replace(self, layers=tuple(layer.per_rank(ranks) for layer in self.layers))

    def layer_parameters(self, layer: int) -> int:
        return self.layers[layer].parameters(self.hidden_size)
