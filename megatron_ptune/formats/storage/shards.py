"""Named arrays as the model-parallel ranks hold them, and joined again for any other layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.formats.storage.manifest import Files
from megatron_ptune.formats.storage.stored_schema import Sharding

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Shards:
    """Named arrays, with each model-parallel rank's share of them."""

    sharding: Sharding
    ranks: list[Arrays]
    """Stage by stage, and within a stage by TP rank."""

    def joined(self) -> Arrays:
        whole: Arrays = {}
        for start in range(0, len(self.ranks), self.sharding.tensor):
            stage = self.ranks[start : start + self.sharding.tensor]
            for name, array in stage[0].items():
                dim = self.sharding.split_dims.get(name)
                slices = (rank[name] for rank in stage)
                whole[name] = array if dim is None else np.concatenate(list(slices), dim)
        return whole

    def within(self, prefix: str) -> Self:
        """Returns the arrays whose names start with `prefix`, under their names without it."""
        split_dims = without_prefix(prefix, self.sharding.split_dims)
        return type(self)(
            self.sharding.model_copy(update={"split_dims": split_dims}),
            [without_prefix(prefix, arrays) for arrays in self.ranks],
        )

    def to_files(self, prefix: str = "") -> Files:
        names = _file_names(self.sharding, prefix)
        return dict(zip(names, map(encode_arrays, self.ranks), strict=True))

    @classmethod
    def from_files(cls, sharding: Sharding, files: Files, prefix: str = "") -> Self:
        names = _file_names(sharding, prefix)
        return cls(sharding, [decode_arrays(files[name]) for name in names])


def _file_names(sharding: Sharding, prefix: str) -> Iterator[str]:
    layout = Layout(sharding.tensor, sharding.pipeline)
    for rank in range(layout.world_size):
        yield f"{prefix}{layout.rank_folder(rank)}/state.safetensors"


def encode_arrays(arrays: Arrays) -> bytes:
    """Returns the arrays as a safetensors file."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def decode_arrays(content: bytes) -> Arrays:
    """Returns the arrays of a safetensors file."""
    return safetensors.numpy.load(content)


def without_prefix(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries whose names start with `prefix`, under their names without it."""
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
