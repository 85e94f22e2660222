"""A task's prompt: named float32 arrays, whole, whatever layout made them. See docs/formats.md."""

from collections.abc import Collection
from typing import Any, Literal

from numpy.typing import NDArray

from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.utils.errors import UserError

Prompt = dict[str, NDArray[Any]]

Depth = Literal["input", "layers", "decoder"]
"""Where virtual tokens act: as input vectors, or as keys and values in all or decoder layers."""

EMBEDDINGS = "embeddings"
"""A shallow prompt's input vectors: [virtual tokens, hidden]."""

HEAD_WEIGHT, HEAD_BIAS = "head_weight", "head_bias"
"""A classifier on BERT's states: [classes, hidden] and [classes]."""

PROJECTOR = "projector"
"""From an external embedding to an input vector: [hidden, the external encoder's width]."""

ENCODER_INPUTS = "inputs"
"""Stored beside a p-tuned prompt: what its encoder made it from."""

MODULES = (HEAD_WEIGHT, HEAD_BIAS, PROJECTOR)

_LAYER = "keys_values_"


def layer_name(layer: int) -> str:
    """A deep prompt's part in one layer: [virtual tokens, 2, key heads, head size]."""
    return f"{_LAYER}{layer}"


def layer_of(name: str) -> int | None:
    return int(name.removeprefix(_LAYER)) if name.startswith(_LAYER) else None


def split_dim(name: str) -> int | None:
    """The dimension that is divided over TP, if any."""
    return 2 if name.startswith(_LAYER) else None


def depth_of(names: Collection[str]) -> Depth:
    if EMBEDDINGS in names:
        return "input"
    return "layers" if layer_name(0) in names else "decoder"


def virtual_parts(prompt: Prompt) -> Prompt:
    """The arrays that have a row for each virtual token."""
    return {name: x for name, x in prompt.items() if name == EMBEDDINGS or name.startswith(_LAYER)}


def check_fits(task: str, prompt: Prompt, architecture: Architecture) -> None:
    depth = depth_of(prompt)
    expected: dict[str, tuple[int, ...]] = {EMBEDDINGS: (architecture.hidden_size,)}
    if depth != "input":
        first = 0 if depth == "layers" else architecture.encoder_layers
        names = map(layer_name, range(first, architecture.num_layers))
        expected = dict.fromkeys(names, (2, architecture.key_heads, architecture.head_size))
    if {name: x.shape[1:] for name, x in virtual_parts(prompt).items()} != expected:
        raise UserError(
            f"The prompt of {task!r} is for a backbone with another width, or other layers or "
            "heads. Give the one that it was tuned on with --backbone PATH."
        )
