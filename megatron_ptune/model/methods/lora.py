"""Low-rank adapters (Hu and others, 2021): a projection's weight W becomes W + BA."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import LORA_A, LORA_B, Prompt
from megatron_ptune.model.methods.method import METHODS, ArraySpec, Method, NewTask
from megatron_ptune.model.projections import projections


@dataclass(frozen=True)
class Lora(Method):
    """A and B for some projections. Every TP rank holds both whole, and multiplies by its share."""

    ranks: frozenset[tuple[str, int]]
    """The name of each projection that it adapts, with its rank there."""

    stored_names = re.compile(rf"({LORA_A}|{LORA_B})\d+_[a-z0-9_]+")

    @classmethod
    def planned(cls, task: NewTask) -> Self | None:
        return cls(task.lora_ranks) if task.lora_ranks else None

    @classmethod
    def stored(cls, prompt: Prompt) -> Self | None:
        matrices = {x: a for x, a in prompt.items() if x.startswith(LORA_A) and a.ndim == 2}
        ranks = {name.removeprefix(LORA_A): len(a) for name, a in matrices.items()}
        return cls(frozenset(ranks.items())) if ranks else None

    def arrays(self, architecture: Architecture) -> Iterator[ArraySpec]:
        ranks = dict(self.ranks)
        for projection in projections(architecture):
            if rank := ranks.get(projection.name):
                shapes = (rank, projection.inputs), (projection.outputs, rank)
                for name, shape in zip(projection.array_names, shapes, strict=True):
                    yield ArraySpec(
                        name=name,
                        shape=shape,
                        layer=projection.layer,
                        tp_reduction="sum",
                        rate_group="adapter",
                    )


METHODS.register("lora", Lora)
