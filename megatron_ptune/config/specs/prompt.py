"""A task's prompt: named float32 arrays, whole, whatever layout made them. See docs/formats.md."""

from typing import Any, Literal

from numpy.typing import NDArray

Prompt = dict[str, NDArray[Any]]

Depth = Literal["input", "layers", "decoder"]
"""Where virtual tokens act: as input vectors, or as keys and values in all or decoder layers."""

EMBEDDINGS = "embeddings"
"""A shallow prompt's input vectors: [virtual tokens, hidden]."""

HEAD_WEIGHT, HEAD_BIAS = "head_weight", "head_bias"
"""A classifier on BERT's states: [classes, hidden] and [classes]."""

PROJECTOR = "projector"
"""From an external embedding to an input vector: [hidden, the external encoder's width]."""

LORA_A, LORA_B = "lora_a_", "lora_b_"
"""How the names of an adapter's arrays start."""

ENCODER_INPUTS = "inputs"
"""Stored beside a p-tuned prompt: what its encoder made it from."""


def layer_name(layer: int) -> str:
    """The name of a deep prompt's array in one layer: [virtual tokens, 2, key heads, head size]."""
    return f"keys_values_{layer}"


def lora_names(projection: str) -> tuple[str, str]:
    """The names of an adapter's arrays for a projection: [rank, inputs] and [outputs, rank]."""
    return LORA_A + projection, LORA_B + projection


def is_lora(name: str) -> bool:
    """Whether an array is an adapter's."""
    return name.startswith((LORA_A, LORA_B))


def state_names(layer: int) -> tuple[str, str]:
    """The names of a deep prompt's first state, and convolution history, in a recurrent layer."""
    return f"state_{layer}", f"history_{layer}"
