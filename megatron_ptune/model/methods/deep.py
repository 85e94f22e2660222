"""Prefix tuning and deep prompt tuning: virtual tokens that act in every layer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import Depth, Prompt, layer_name, state_names
from megatron_ptune.model.methods.method import METHODS, ArraySpec, NewTask, PromptMethod

_KEYS_VALUES = re.compile(r"keys_values_\d+")


@dataclass(frozen=True)
class DeepPrompt(PromptMethod):
    """Keys and values in each layer that attends, and a first state in each recurrent one.

    With the depth `decoder` it leaves an encoder alone, as PEFT's prefixes for T5 do.
    """

    depth: Depth = "layers"

    stored_names = re.compile(r"(keys_values|state|history)_\d+")

    @classmethod
    def planned(cls, task: NewTask) -> Self | None:
        depth = task.spec.depth
        return None if depth in (None, "input") else cls(task.spec.template.virtual_tokens, depth)

    @classmethod
    def stored(cls, prompt: Prompt) -> Self | None:
        lengths = {len(array) for name, array in prompt.items() if _KEYS_VALUES.fullmatch(name)}
        if len(lengths) != 1:
            return None
        has_first_layer = any(name in prompt for name in (layer_name(0), *state_names(0)))
        return cls(lengths.pop(), "layers" if has_first_layer else "decoder")

    def arrays(self, architecture: Architecture) -> Iterator[ArraySpec]:
        for layer in range(self._first_layer(architecture), architecture.num_layers):
            if layer in architecture.key_owners:
                yield self._keys_values(layer, architecture)
            elif layer in architecture.recurrences:
                yield from _states(layer, architecture)

    def placeholders(self, architecture: Architecture) -> Iterator[ArraySpec]:
        """A task has the same place among the stacked prompts in every layer, even an encoder's."""
        for layer in range(self._first_layer(architecture)):
            yield self._keys_values(layer, architecture)

    def _first_layer(self, architecture: Architecture) -> int:
        return architecture.encoder_layers if self.depth == "decoder" else 0

    def _keys_values(self, layer: int, architecture: Architecture) -> ArraySpec:
        return ArraySpec(
            name=layer_name(layer),
            shape=(self.virtual_tokens, *architecture.attentions[layer].slot_shape),
            layer=layer,
            split_dim=2,
            follows_key_heads=True,
            tp_reduction="sum",
            per_token=True,
            scaled_by_head=True,
        )


def _states(layer: int, architecture: Architecture) -> Iterator[ArraySpec]:
    spec = architecture.recurrences[layer]
    for name, shape in zip(state_names(layer), (spec.state_shape, spec.history_shape), strict=True):
        yield ArraySpec(
            name=name,
            shape=shape,
            layer=layer,
            split_dim=1,
            tp_reduction="sum",
            scaled_by_head=True,
        )


METHODS.register("deep", DeepPrompt)
