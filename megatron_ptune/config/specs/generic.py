"""Where things are in a model that keeps transformers' own layers, as a trace found them."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Sublayer = Literal["attention", "mlp"]

LinearSplit = Literal["column", "gathered", "row", "scattered"]
"""How TP divides a linear. `column` and `gathered` divide its outputs, which the latter joins
again. `row` and `scattered` divide its inputs, which the latter is given whole."""


@dataclass(frozen=True, kw_only=True)
class LinearSpec:
    """A layer's linear module, or several that read the same tensor and are multiplied as one."""

    paths: tuple[str, ...]
    """Their paths in the layer, in the order in which they are called."""
    inputs: int
    outputs: tuple[int, ...]
    has_bias: bool
    split: LinearSplit | None
    sublayer: Sublayer | None
    """None for an expert's, which sees only some tokens and takes no adapter."""

    @property
    def splits_inputs(self) -> bool:
        return self.split in ("row", "scattered")

    @property
    def split_widths(self) -> tuple[int, ...]:
        """The sizes that TP must divide."""
        return (self.inputs,) if self.splits_inputs else self.outputs if self.split else ()

    def per_rank(self, ranks: int) -> "LinearSpec":
        if self.splits_inputs:
            return replace(self, inputs=self.inputs // ranks)
        return (
            replace(self, outputs=tuple(x // ranks for x in self.outputs)) if self.split else self
        )


class ExpertsForm(NamedTuple):
    """How a model's stacked experts hold their weights."""

    paths: tuple[str, ...]
    """Their modules."""
    first: str
    """The name of the first of their two tensors."""
    parts: tuple[str, ...]
    """The projections that follow each other in that one."""
    is_transposed: bool


class LayerTable(NamedTuple):
    """An embedding whose vector for a token has a part for each layer in turn, as Gemma 4 has."""

    path: str
    tokens: int
    layer_width: int


@dataclass(frozen=True, kw_only=True)
class GenericSpec:
    """A model of the generic family. Paths are those of transformers' class with the head."""

    settings: str
    """The config that the class is built from, in JSON."""
    class_name: str
    layers: str
    """The path of the list of layers."""
    embedding: str
    head: str
    experts: ExpertsForm | None
    weights: tuple[str, ...]
    """The names of its tensors."""
    outer_parameters: int
    """The other weights outside its layers, embedding and head, which every rank holds."""
    layer_tables: tuple[LayerTable, ...]
    layer_results: int | None
    """The length of the tuple that a layer returns, or None if it returns its states alone."""
    layers_read_inputs: bool
    """Whether every layer is given something that is made from the input vectors and ids."""
    caches_keys: bool
    """Whether transformers' cache holds each layer's own keys and values, all of one shape."""
    has_tensor_plan: bool
    has_pipeline_plan: bool
