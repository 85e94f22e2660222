"""The generic family: any other decoder that transformers has, with transformers' own layers."""

from itertools import product

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.generic import GenericSpec
from megatron_ptune.model.families.family import Family, TensorSource, WeightMap, embedding_and_head
from megatron_ptune.model.families.llama_style import ROTARY_TABLES
from megatron_ptune.pretrained.protocol import Pretrained


def describe(pretrained: Pretrained) -> Architecture:
    """Returns the architecture that a pass through transformers' class shows."""
    from megatron_ptune.model.families.generic.description import describe  # it needs torch

    return describe(pretrained)


def weight_map(architecture: Architecture) -> WeightMap:
    """Returns where the parameters of a `GenericStage` are in a checkpoint."""
    generic = architecture.generic
    assert generic is not None
    embedding, head = f"{generic.embedding}.weight", f"{generic.head}.weight"
    weights = embedding_and_head(architecture, embedding, head_key=head)
    weights["head_bias.weight"] = [TensorSource(f"{generic.head}.bias")]
    weights |= {f"model.{key}": [TensorSource(key)] for key in generic.weights}
    for number, layer in enumerate(architecture.layers):
        for linear, kind in product(layer.linears, ("weight", "bias")):
            paths = [f"{generic.layers}.{number}.{path}" for path in linear.paths]
            weights[f"model.{paths[0]}.linear.{kind}"] = [
                TensorSource(f"{x}.{kind}") for x in paths
            ]
    if architecture.experts is not None:
        weights |= _experts(generic, architecture.experts.count)
    return weights


def _experts(generic: GenericSpec, count: int) -> WeightMap:
    assert generic.experts is not None
    projections = {"up": generic.experts.parts, "down": ("down_proj",)}
    return {
        f"model.{path}.{linear}.weight": [
            TensorSource(f"{path}.{expert}.{name}.weight")
            for expert in range(count)
            for name in names
        ]
        for path in generic.experts.paths
        for linear, names in projections.items()
    }


GENERIC = Family(describe, weight_map, leftovers=ROTARY_TABLES)
