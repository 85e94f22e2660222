"""What a backbone computes, layer by layer, whichever family it comes from."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from megatron_ptune.config.specs.generic import GenericSpec, LinearSpec
from megatron_ptune.config.specs.sharding import HeadSplit

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared", "silu"]


@dataclass(frozen=True)
class NormSpec:
    """A layer norm or an RMS norm."""

    kind: Literal["layer", "rms"]
    epsilon: float
    zero_centered: bool = False
    """Whether its checkpoint holds the weight less one."""
    bias: bool = True
    """Whether a layer norm has a bias. An RMS norm never has one."""


@dataclass(frozen=True)
class LearnedPositions:
    """A table of `max_positions` vectors, added to the input."""

    first: int = 0
    """RoBERTa's table starts with rows that no position has."""
    token_types: int = 0
    """The rows of BERT's second table, which is added too."""


@dataclass(frozen=True)
class RelativePositions:
    """T5's learned bias on attention scores, by bucket of distance. Each stack has one table."""

    buckets: int
    max_distance: int


@dataclass(frozen=True)
class RotarySpec:
    """Rotary positions, with any scaling for a longer context."""

    theta: float
    factor: float = 1.0
    """How much positions are compressed."""
    wavelengths: tuple[float, float] | None = None
    """Llama 3 compresses waves longer than the second fully, and shorter than the first not."""
    fraction: float = 1.0
    """How much of each head is rotated, from its start."""
    stretch: tuple[float, ...] | None = None
    """YaRN and LongRoPE give each wave a factor of its own."""
    long_stretch: tuple[float, ...] | None = None
    """LongRoPE's, for all the positions of a row that is longer than `longrope_threshold`."""
    longrope_threshold: int | None = None
    magnitude: float = 1.0
    """The factor on the rotated features."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One attention sublayer: its heads, its mask, and what it does to the scores."""

    heads: int
    key_heads: int
    head_size: int
    scale: float
    """The factor on the scores."""
    causal: bool
    window: int | None = None
    """A query sees the keys that are fewer positions away than this."""
    softcap: float | None = None
    """Scores become `softcap × tanh(score / softcap)`."""
    rotary: RotarySpec | None = None
    relative_bias_factor: float | None = None
    """The multiple of the `RelativePositions` bias that is added to the scores."""
    query_key_norm: NormSpec | None = None
    """A norm over each head of the queries and the keys, before any rotation."""
    input_bias: bool = False
    """Whether the projections of queries, keys and values have a bias."""
    output_bias: bool = False
    output_gate: bool = False
    """Whether the heads' outputs are multiplied by the sigmoid of a projection of the input."""
    centers_keys: bool = False
    """Whether the keys' bias is left out where it is not rotated, which changes no softmax.

    That includes what the projection makes of the layer norm's bias.
    Pythia's is so large that its scores, and so its gradients, would lose most of their digits.
    """
    keys_from: int | None = None
    """An earlier layer whose keys and values it attends to, if it makes none of its own."""

    @property
    def head_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_heads, self.head_size

    @property
    def slot_shape(self) -> tuple[int, int, int]:
        """The shape of one token's keys and values."""
        return 2, self.key_heads, self.head_size

    def split(self, ranks: int) -> HeadSplit:
        return HeadSplit(self.heads, self.key_heads, ranks)

    def per_rank(self, ranks: int) -> "AttentionSpec":
        """The spec with the heads that each of that many TP ranks computes."""
        split = self.split(ranks)
        return replace(self, heads=split.queries(0).size, key_heads=split.keys(0).size)

    def parameters(self, hidden_size: int) -> int:
        heads = (2 + self.output_gate) * self.heads + 2 * self.key_heads
        return heads * self.head_size * hidden_size


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet (Yang and others, 2024): a short convolution, and then a recurrence."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int
    activation: Activation
    """The activation after the convolution."""
    output_norm: NormSpec
    """The norm over each head's outputs."""

    @property
    def channels(self) -> int:
        """The convolution's channels: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.key_size, self.value_heads, self.value_size

    @property
    def history_shape(self) -> tuple[int, int, int]:
        """The shape of the convolution's earlier inputs: by key head, a query, key and values."""
        return self.kernel_size - 1, self.key_heads, self.channels // self.key_heads

    @property
    def state_numbers(self) -> int:
        return math.prod(self.state_shape) + math.prod(self.history_shape)

    def per_rank(self, ranks: int) -> "DeltaNetSpec":
        key_heads, value_heads = self.key_heads // ranks, self.value_heads // ranks
        return replace(self, key_heads=key_heads, value_heads=value_heads)

    def parameters(self, hidden_size: int) -> int:
        return (self.channels + 2 * self.value_heads * (self.value_size + 1)) * hidden_size


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts: a router sends each token to some, and weights their outputs."""

    count: int
    per_token: int
    normalizes: bool
    """Whether the weights of a token's experts are made to add up to one."""
    shared_size: int = 0
    """The units of a further expert that every token goes through, weighted by a sigmoid gate."""


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A feed-forward sublayer, dense or with experts."""

    size: int
    """The number of hidden units; with experts, each one's."""
    activation: Activation
    gated: bool = False
    bias: bool = False
    overflows_float16: bool = False
    """Whether the activation and the last projection stay in float32 in a run in float16."""

    experts: ExpertsSpec | None = None

    @property
    def active_size(self) -> int:
        """The units that one token goes through."""
        if self.experts is None:
            return self.size
        return self.size * self.experts.per_token + self.experts.shared_size

    def per_rank(self, ranks: int) -> "MlpSpec":
        experts = self.experts
        if experts is not None:
            experts = replace(experts, shared_size=experts.shared_size // ranks)
        return replace(self, size=self.size // ranks, experts=experts)

    def parameters(self, hidden_size: int, *, active: bool = False) -> int:
        matrices = 3 if self.gated else 2
        if self.experts is None:
            return matrices * self.size * hidden_size
        count, shared = self.experts.count, self.experts.shared_size
        units = self.active_size if active else self.size * count + shared
        return (matrices * units + count + bool(shared)) * hidden_size


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer: its sublayers, their norms, and how they join the residual stream."""

    mixer: AttentionSpec | DeltaNetSpec
    """How tokens exchange information."""
    cross_attention: AttentionSpec | None = None
    """The attention over the encoder's output, if there is one."""
    mlp: MlpSpec
    norm: NormSpec
    """The kind of norm that each sublayer has."""
    residual: Literal["pre_norm", "post_norm", "sandwich", "parallel"] = "pre_norm"
    """`x + f(norm(x))`; `norm(x + f(x))`; `x + norm(f(norm(x)))`; or as the first, with the mixer
    and the MLP both reading the layer's input."""
    branch_scale: float = 1.0
    """The factor on what each sublayer adds."""
    has_mixer_norm: bool = True
    linears: tuple[LinearSpec, ...] = ()
    """Those of a layer that is transformers' own. Its norm and dense MLP only serve estimates."""

    def __post_init__(self) -> None:
        cross = self.cross_attention
        if cross is None:
            return
        if cross.causal or cross.rotary or cross.relative_bias_factor or cross.query_key_norm:
            raise ValueError("cross-attention is implemented without positions or query/key norm")

    @property
    def self_attention(self) -> AttentionSpec:
        """The mixer of a layer that is known to attend."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer

    def per_rank(self, ranks: int) -> "LayerSpec":
        """The spec with the heads and feed-forward units of one of that many TP ranks."""
        return replace(
            self,
            mixer=self.mixer.per_rank(ranks),
            cross_attention=self.cross_attention and self.cross_attention.per_rank(ranks),
            mlp=self.mlp.per_rank(ranks),
            linears=tuple(linear.per_rank(ranks) for linear in self.linears),
        )

    def parameters(self, hidden_size: int, *, active: bool = False) -> int:
        """How many weights it has; with `active`, only those that a token is multiplied by."""
        in_cross = self.cross_attention.parameters(hidden_size) if self.cross_attention else 0
        in_mlp = self.mlp.parameters(hidden_size, active=active)
        if self.linears:
            in_experts = in_mlp if self.mlp.experts else 0
            return in_experts + sum(x.inputs * sum(x.outputs) for x in self.linears)
        return self.mixer.parameters(hidden_size) + in_cross + in_mlp


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that a backbone computes, apart from the values of its weights."""

    family: str
    """The model type under which its weight map is registered."""
    kind: Literal["decoder", "encoder", "encoder_decoder"]
    """An `encoder` such as BERT has one stack, which runs in a decoder's place, and no head."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    """The layers, numbered through the encoder and on through the decoder."""
    final_norm: NormSpec | None
    """The norm at the end of each stack."""
    max_positions: int
    positions: LearnedPositions | RelativePositions | None
    """The position tables that a stack's layers share. Rotary positions need none."""
    embedding_scale: float = 1.0
    """The factor on the embedding table's vectors, and so on no virtual token."""
    input_scale: float = 1.0
    """The factor on every input vector."""
    input_norm: NormSpec | None = None
    """The norm of the input vectors, with their positions."""
    tied_head: bool
    head_scale: float = 1.0
    logit_softcap: float | None = None
    head_bias: bool = False
    decoder_start: int | None = None
    """The token that T5's decoder starts with. None for the tokenizer's BOS."""
    generic: GenericSpec | None = None
    """Set if its layers are transformers' own."""

    def __post_init__(self) -> None:
        # Our own layers share their rotations and position biases.
        if not self.generic and len({spec.head_shape for spec in self.attentions.values()}) != 1:
            raise ValueError("all layers must have the same heads, key heads and head size")

    @cached_property
    def attentions(self) -> dict[int, AttentionSpec]:
        """The mixers that attend, by layer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: x for number, x in mixers if isinstance(x, AttentionSpec)}

    @cached_property
    def key_owners(self) -> dict[int, AttentionSpec]:
        """Those that make keys and values of their own, which a deep prompt and a cache hold."""
        return {number: x for number, x in self.attentions.items() if x.keys_from is None}

    @cached_property
    def recurrences(self) -> dict[int, DeltaNetSpec]:
        """The mixers that are recurrent, by layer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: x for number, x in mixers if isinstance(x, DeltaNetSpec)}

    @property
    def first_attention(self) -> AttentionSpec:
        return next(iter(self.attentions.values()))

    @property
    def heads(self) -> int:
        return self.first_attention.heads

    @property
    def key_heads(self) -> int:
        return self.first_attention.key_heads

    @property
    def head_size(self) -> int:
        return self.first_attention.head_size

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def narrowed_layer(self) -> int | None:
        """The last layer, if past its keys and values it runs only where there is an output."""
        return None if self.generic else self.num_layers - 1

    @property
    def layers_read_ids(self) -> bool:
        """Whether its layers need the tokens' ids, and not only their vectors."""
        return self.generic is not None and self.generic.layers_read_inputs

    @cached_property
    def most_stages(self) -> int:
        """How many pipeline stages it can fill. Layers that share keys all stay on the last."""
        shared = (x.keys_from for x in self.attentions.values() if x.keys_from is not None)
        return min(shared, default=self.num_layers - 1) + 1

    @cached_property
    def encoder_layers(self) -> int:
        """How many layers belong to an encoder that feeds a decoder."""
        if not self.has_encoder:
            return 0
        return sum(layer.cross_attention is None for layer in self.layers)

    @property
    def decoder_layers(self) -> int:
        return self.num_layers - self.encoder_layers

    @property
    def has_encoder(self) -> bool:
        return self.kind == "encoder_decoder"

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """The experts of the layers that have some."""
        return next(filter(None, (layer.mlp.experts for layer in self.layers)), None)

    @property
    def conv_history(self) -> int | None:
        """The earlier tokens that a recurrent layer's convolution reads, if there is one."""
        return next((spec.kernel_size - 1 for spec in self.recurrences.values()), None)

    @cached_property
    def longrope_threshold(self) -> int | None:
        """The length beyond which LongRoPE rotates a row otherwise, from its first position."""
        rotaries = filter(None, (spec.rotary for spec in self.attentions.values()))
        return next(filter(None, (rotary.longrope_threshold for rotary in rotaries)), None)

    @property
    def windows(self) -> list[int]:
        """The sliding windows that a row can outgrow, one for each layer that has one."""
        windows = filter(None, (spec.window for spec in self.attentions.values()))
        return [window for window in windows if window < self.max_positions]

    @property
    def is_all_windowed(self) -> bool:
        """Whether every layer has such a window, so that none sees a long row's start."""
        return len(self.windows) == self.num_layers

    @property
    def centers_head(self) -> bool:
        """Whether half precision takes the mean row out of the head, which changes no softmax.

        After a layer norm all logits may be far from zero. Pythia's are near 1,000, where bf16
        has steps of 4.
        """
        has_layer_norm = self.final_norm is not None and self.final_norm.kind == "layer"
        return self.generates and has_layer_norm and self.logit_softcap is None

    @property
    def generates(self) -> bool:
        return self.kind != "encoder"

    @property
    def parameters(self) -> int:
        """How many weights take part in matmuls: the layers' and the head's."""
        layers = sum(layer.parameters(self.hidden_size) for layer in self.layers)
        head = self.vocab_size * self.hidden_size if self.generates else 0
        return layers + head

    def head_split(self, ranks: int) -> HeadSplit:
        """How TP divides the heads of the layers that have the fewest key heads."""
        return min(self.attentions.values(), key=lambda spec: spec.key_heads).split(ranks)

    def per_rank(self, ranks: int) -> "Architecture":
        """The architecture with the layers as one of that many TP ranks has them."""
        return replace(self, layers=tuple(layer.per_rank(ranks) for layer in self.layers))

    def layer_parameters(self, layer: int, *, active: bool = False) -> int:
        return self.layers[layer].parameters(self.hidden_size, active=active)
