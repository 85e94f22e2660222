"""The KV cache: keys and values that outlive a step, a token to a slot.

Attention names its keys by slot, so a sequence's slots need not be neighbours, and sequences can
share some.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.kernels.attention.plan import Indices

# Attention reads slot 0 as padding, and a masked NaN is still NaN. So that slot stays zero.
_PADDING_SLOTS = 1


class KVCache:
    """A slot is the same row in every layer's tensor. The tensors grow when slots run out."""

    def __init__(self) -> None:
        self.capacity = _PADDING_SLOTS
        self._free: list[int] = []
        self._layers: dict[int, Tensor] = {}

    @property
    def slots_in_use(self) -> int:
        return self.capacity - _PADDING_SLOTS - len(self._free)

    def allocate(self, count: int) -> Indices:
        if count > len(self._free):
            grown = max(self.capacity + count, self.capacity * 3 // 2)
            self._free[:0] = reversed(range(self.capacity, grown))
            self.capacity = grown
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def free(self, slots: Indices) -> None:
        self._free += slots[::-1].tolist()

    def write(self, layer: int, slots: Tensor, keys_values: Tensor) -> None:
        """`keys_values` is [tokens, 2, key heads, head size]."""
        held = self._layers.get(layer, keys_values[:0])
        if len(held) < self.capacity:
            room = held.new_zeros(self.capacity - len(held), *held.shape[1:])
            held = self._layers[layer] = torch.cat([held, room])
        held.index_copy_(0, slots, keys_values)

    def read(self, layer: int) -> Tensor:
        """[slots, 2, key heads, head size]"""
        return self._layers[layer]


@dataclass(frozen=True)
class SlotMapping:
    """Where the keys and values of a microbatch's new tokens go."""

    cache: KVCache
    slots: Tensor

    def update(self, layer: int, keys_values: Tensor | None) -> Tensor:
        """Store the new tokens, if there are any, and give all that the layer holds."""
        if keys_values is not None:
            self.cache.write(layer, self.slots, keys_values)
        return self.cache.read(layer)
