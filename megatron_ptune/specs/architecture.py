"""The switches in which the supported families differ, and where their weights are kept."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_ptune.pretrained.protocol import Weights

Activation = Literal["gelu", "gelu_tanh", "relu", "relu_squared", "silu"]


@dataclass(frozen=True)
class LearnedPositions:
    """A table of `max_positions` vectors, added to the input."""

    first: int = 0
    """RoBERTa's table starts with rows that no position has."""
    token_types: int = 0
    """BERT also adds the vector of the first type, and then applies a norm."""


@dataclass(frozen=True)
class RotaryPositions:
    theta: float
    factor: float = 1.0
    """How much positions are compressed."""
    wavelengths: tuple[float, float] | None = None
    """Llama 3 compresses waves longer than the second fully, and shorter than the first not."""
    share: float = 1.0
    """Of each head, the first part that is turned."""


@dataclass(frozen=True)
class RelativePositions:
    """T5's learned bias on attention scores, by bucket of distance."""

    buckets: int
    max_distance: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    ffn_size: int
    heads: int
    key_heads: int
    head_size: int
    encoder_layers: int = 0
    decoder_layers: int
    generates: bool = True
    """False for BERT. Its one stack takes a decoder's place, but is not causal and has no head."""
    max_positions: int
    positions: LearnedPositions | RotaryPositions | RelativePositions
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    norms_after: bool = False
    """Whether norms follow each residual sum. The stack then ends in no norm of its own."""
    activation: Activation
    gated: bool = False
    input_bias: bool = False
    """On queries, keys and values."""
    output_bias: bool = False
    """On attention's output."""
    ffn_bias: bool = False
    attention_scale: float
    scores_grow: bool = False
    bias_grows: bool = False
    """Whether scores, or their bias by distance, are multiplied by the layer's number."""
    query_key_norm: bool = False
    window: int | None = None
    tied_head: bool
    head_scale: float = 1.0
    head_bias: bool = False
    decoder_start: int | None = None

    @property
    def num_layers(self) -> int:
        """Layers are numbered through the encoder and on through the decoder."""
        return self.encoder_layers + self.decoder_layers

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def parameters(self) -> int:
        """In the layers and the head: those that are multiplied."""
        layers = sum(map(self.layer_parameters, range(self.num_layers)))
        return layers + self.vocab_size * self.hidden_size * self.generates

    def number_in_stack(self, layer: int) -> int:
        """From 1, in the encoder and again in the decoder."""
        return 1 + layer - (0 if layer < self.encoder_layers else self.encoder_layers)

    def layer_parameters(self, layer: int) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.head_size
        crosses = self.has_encoder and layer >= self.encoder_layers
        return self.hidden_size * (attention * (1 + crosses) + self.ffn_size * (2 + self.gated))


class Source:
    """A tensor of the checkpoint, under the first of `keys` that it has."""

    def __init__(self, *keys: str, transposed: bool = False, part: tuple[int, int] = (0, 1)):
        self.keys = keys
        self.transposed = transposed
        self.part = part
        """Which of how many equal blocks of rows, when it holds several projections."""

    def key_in(self, files: "Weights") -> str:
        for key in self.keys:
            if key in files:
                return key
        raise UserError(
            f"{files.name} has no tensor {self.keys[0]}, which its config calls for. Name a whole "
            "language model, with the config that came with it."
        )


WeightMap = dict[str, list[Source]]
"""For each of our parameters, the tensors whose slices are stacked to make it."""
