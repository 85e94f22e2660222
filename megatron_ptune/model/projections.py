"""The weights that an adapter can change: one for each of the checkpoint's linear modules.

A stage stacks projections into one linear, such as queries, keys and values. A checkpoint may have
one module for them or several, and an adapter has the same, so that it is PEFT's LoRA.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from megatron_ptune.config.prompt_methods import LoraTargets
from megatron_ptune.config.specs.architecture import Architecture, AttentionSpec, LayerSpec
from megatron_ptune.config.specs.generic import GenericSpec
from megatron_ptune.config.specs.prompt import lora_names
from megatron_ptune.model.families import weight_map
from megatron_ptune.model.families.family import TensorSource, WeightMap


class Part(NamedTuple):
    """Some outputs of a stage's linear, such as the keys."""

    place: int
    """Its number among the parts that the linear stacks."""
    outputs: int
    source: TensorSource


@dataclass(frozen=True)
class Projection:
    """One linear module of the checkpoint."""

    name: str
    """Its layer and its parts, as in `3_query_key_value`."""
    layer: int
    linear: str
    """The path in its layer of the linear that has it."""
    inputs: int
    parts: tuple[Part, ...]
    path: str
    """The path of its linear in a stage."""
    is_in_mlp: bool

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def array_names(self) -> tuple[str, str]:
        """The names of an adapter's A and B for it."""
        return lora_names(self.name)

    def is_among(self, targets: LoraTargets) -> bool:
        return targets in ("all", "mlp" if self.is_in_mlp else "attention")


@lru_cache(maxsize=8)
def projections(architecture: Architecture) -> tuple[Projection, ...]:
    """Returns a backbone's projections, in order. Experts and their routers have none."""
    weights, found = weight_map(architecture), []
    if architecture.generic is not None:
        return tuple(_of_generic(architecture.layers, architecture.generic, weights))
    for layer, spec in enumerate(architecture.layers):
        for linear, inputs, outputs in _linears(spec, architecture.hidden_size):
            by_module: dict[str, dict[str, Part]] = defaultdict(dict)
            path, is_in_mlp = f"layers.{layer}.{linear}", linear.startswith("mlp.")
            sources = weights[f"{path}.weight"]
            for place, (name, source) in enumerate(zip(outputs, sources, strict=True)):
                by_module[source.keys[0]][name] = Part(place, outputs[name], source)
            for parts in by_module.values():
                name, own = "_".join([str(layer), *parts]), tuple(parts.values())
                found.append(Projection(name, layer, linear, inputs, own, path, is_in_mlp))
    return tuple(found)


def _of_generic(
    layers: Sequence[LayerSpec], generic: GenericSpec, weights: WeightMap
) -> Iterator[Projection]:
    for layer, spec in enumerate(layers):
        for linear in (x for x in spec.linears if x.sublayer is not None):
            path = f"model.{generic.layers}.{layer}.{linear.paths[0]}.linear"
            for place, module in enumerate(linear.paths):
                name = f"{layer}_{module.replace('.', '_').lower()}"
                parts = (Part(place, linear.outputs[place], weights[f"{path}.weight"][place]),)
                is_in_mlp = linear.sublayer == "mlp"
                yield Projection(name, layer, module, linear.inputs, parts, path, is_in_mlp)


def _linears(layer: LayerSpec, hidden: int) -> Iterator[tuple[str, int, dict[str, int]]]:
    """Yields each linear's path, its inputs, and the outputs of the parts that it stacks."""
    mixer, cross, mlp = layer.mixer, layer.cross_attention, layer.mlp
    if isinstance(mixer, AttentionSpec):
        queries, keys = mixer.heads * mixer.head_size, mixer.key_heads * mixer.head_size
        gates = {"output_gate": queries} if mixer.output_gate else {}
        parts = {"query": queries, "key": keys, "value": keys} | gates
        yield "attention.query_key_value", hidden, parts
        yield "attention.output", queries, {"output": hidden}
    else:
        keys, values = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size
        parts = {"query": keys, "key": keys, "value": values, "output_gate": values}
        parts |= {"strength": mixer.value_heads, "decay": mixer.value_heads}
        yield "attention.input", hidden, parts
        yield "attention.output", values, {"output": hidden}
    if cross is not None:
        queries, keys = cross.heads * cross.head_size, cross.key_heads * cross.head_size
        yield "cross_attention.query", hidden, {"cross_query": queries}
        yield "cross_attention.key_value", hidden, {"cross_key": keys, "cross_value": keys}
        yield "cross_attention.output", queries, {"cross_output": hidden}
    if mlp.experts is None:
        yield "mlp.up", hidden, dict.fromkeys(["gate", "up"] if mlp.gated else ["up"], mlp.size)
        yield "mlp.down", mlp.size, {"down": hidden}
