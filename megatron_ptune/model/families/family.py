"""What a family provides, and the registry that finds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.pretrained.protocol import Pretrained, Weights
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.registry import Registry


class Interleaving(NamedTuple):
    """A tensor whose projections take turns, a head at a time."""

    part: int
    parts: int
    head_size: int


class TensorSource:
    """A tensor of the checkpoint, under the first of `keys` that it has.

    The backbone's fingerprint hashes `keys[0]`, so changing that one disowns stored prompts.
    """

    def __init__(
        self,
        *keys: str,
        own: str | None = None,
        transposed: bool = False,
        other_rows: tuple[int, int] = (0, 0),
        interleaved: Interleaving | None = None,
    ):
        self.keys = keys
        self.own = own
        """For one of several tied tensors, its own key. A file that has it overrules the tie."""
        self.candidates = keys if own is None else (own, *keys)
        self.transposed = transposed
        self.other_rows = other_rows
        """How many rows of other projections come before its own, and after them."""
        self.interleaved = interleaved

    @property
    def transformers_key(self) -> str:
        """Its name in the transformers class that has the head."""
        return next((key for key in self.keys if key.startswith("transformer.")), self.keys[0])

    def key_in(self, weights: Weights) -> str:
        for key in self.candidates:
            if key in weights:
                return key
        raise UserError(
            f"{weights.name} has no tensor {self.keys[0]}, which its config calls for. Name a "
            "whole language model, with the config that came with it."
        )


WeightMap = dict[str, list[TensorSource]]
"""For each parameter of a `Stage`, the tensors whose slices are stacked to make it."""


def fused_sources(sizes: Sequence[int], *keys: str, transposed: bool = False) -> list[TensorSource]:
    """The sources in a tensor that has projections of these sizes, one after another."""
    others = ((sum(sizes[:index]), sum(sizes[index + 1 :])) for index in range(len(sizes)))
    return [TensorSource(*keys, transposed=transposed, other_rows=rows) for rows in others]


def embedding_and_head(
    architecture: Architecture, *embedding_keys: str, head_key: str = "lm_head.weight"
) -> WeightMap:
    """A decoder's two tables. If they are tied, either stands in for the other."""
    if architecture.tied_head:
        embedding = TensorSource(*embedding_keys, head_key)
        head = TensorSource(*embedding_keys, own=head_key)
    else:
        embedding, head = TensorSource(*embedding_keys), TensorSource(head_key)
    return {"embedding.weight": [embedding], "head.weight": [head]}


@dataclass(frozen=True)
class Family:
    """How a family's settings and weights are read: two functions, which need no torch."""

    describe: Callable[[Pretrained], Architecture]
    """Reads the model's settings, and refuses by name those that the blocks do not implement."""
    weight_map: Callable[[Architecture], WeightMap]
    config_name: str = "config.json"
    """The file whose settings `describe` understands."""
    leftovers: tuple[str, ...] = ()
    """Patterns for the keys of tensors that a checkpoint may hold, and that change no result."""
    may_hold_heads: bool = True
    """Whether a tensor outside the backbone's modules is taken to be another task's head."""
    may_name_code: bool = False
    """Whether its published configs have an `auto_map`, from before transformers had the class."""


FAMILIES = Registry[Family]("megatron_ptune.model.families")


def register(family: Family, *model_types: str) -> None:
    """Adds a family to the registry, under each of its model types."""
    for model_type in model_types:
        FAMILIES.register(model_type, family)
