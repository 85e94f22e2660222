"""Named arrays as the model-parallel ranks hold them, and joined again for any other layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel

from megatron_ptune.specs.layout import Layout
from megatron_ptune.storage.manifest import Files

Arrays = dict[str, NDArray[Any]]


class Sharding(BaseModel):
    tensor: int
    pipeline: int
    split_dims: dict[str, int]
    """The arrays that are divided over TP. Each TP rank has a whole copy of the others."""

    def folder(self, rank: int) -> str:
        return Layout(self.tensor, self.pipeline).rank_folder(rank)


@dataclass(frozen=True)
class Shards:
    sharding: Sharding
    ranks: list[Arrays]
    """Stage by stage, and within a stage by TP rank."""

    def joined(self) -> Arrays:
        whole: Arrays = {}
        for start in range(0, len(self.ranks), self.sharding.tensor):
            stage = self.ranks[start : start + self.sharding.tensor]
            for name, array in stage[0].items():
                dim = self.sharding.split_dims.get(name)
                whole[name] = (
                    array if dim is None else np.concatenate([r[name] for r in stage], dim)
                )
        return whole

    def within(self, prefix: str) -> Self:
        """The arrays whose names start with `prefix`, without it."""
        split_dims = without_prefix(prefix, self.sharding.split_dims)
        return type(self)(
            self.sharding.model_copy(update={"split_dims": split_dims}),
            [without_prefix(prefix, arrays) for arrays in self.ranks],
        )

    def to_files(self, prefix: str = "") -> Files:
        return {
            f"{prefix}{self.sharding.folder(rank)}/state.safetensors": encode(arrays)
            for rank, arrays in enumerate(self.ranks)
        }

    @classmethod
    def from_files(cls, sharding: Sharding, files: Files, prefix: str = "") -> Self:
        ranks = range(sharding.tensor * sharding.pipeline)
        names = (f"{prefix}{sharding.folder(rank)}/state.safetensors" for rank in ranks)
        return cls(sharding, [decode(files[name]) for name in names])


def encode(arrays: Arrays) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def decode(content: bytes) -> Arrays:
    return safetensors.numpy.load(content)


def without_prefix(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
