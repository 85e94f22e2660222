"""A checkpoint's tensors, or some of them, under other names."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from megatron_ptune.pretrained.protocol import Region, Weights, coded_weight

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.pretrained.coded_weight import CodedWeight


class RenamedWeights:
    """Weights whose tensors are those that `keys` maps their names to. A scalar is one row."""

    def __init__(self, stored: Weights, keys: Mapping[str, str]) -> None:
        self.name, self._stored, self._keys = stored.name, stored, keys

    def __contains__(self, key: str) -> bool:
        return key in self._keys and self._keys[key] in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def shape(self, key: str) -> tuple[int, ...]:
        return self._stored.shape(self._keys[key]) or (1,)

    def coded(self, key: str) -> "CodedWeight | None":
        return coded_weight(self._stored, self._keys[key])

    def read(self, key: str, region: Region) -> "Tensor":
        if not self._stored.shape(self._keys[key]):
            return self._stored.read(self._keys[key], ())[None]
        return self._stored.read(self._keys[key], region)
