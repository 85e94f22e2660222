"""Keys and values that outlive a step, kept a token to a slot.

Attention names its keys by index, so a sequence's slots need not be neighbours, and sequences can
share some.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.kernels.padded_attention import Indices


class KVCache:
    """A slot is the same row in every layer's tensor. The tensors grow when slots run out."""

    def __init__(self, reserved: int = 0) -> None:
        """The first `reserved` slots are the deep prompts'."""
        self.capacity = self._reserved = reserved
        self._free: list[int] = []
        self._layers: dict[object, Tensor] = {}

    @property
    def slots_in_use(self) -> int:
        return self.capacity - self._reserved - len(self._free)

    def take(self, count: int) -> Indices:
        if count > len(self._free):
            grown = max(self.capacity + count, self.capacity * 3 // 2)
            self._free[:0] = reversed(range(self.capacity, grown))
            self.capacity = grown
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def release(self, slots: Indices) -> None:
        self._free += slots[::-1].tolist()

    def store(
        self, layer: object, slots: Tensor, keys_values: Tensor, reserved: Tensor | None
    ) -> Tensor:
        held = self._layers.get(layer, keys_values[:0] if reserved is None else reserved)
        if len(held) < self.capacity:
            # Zeros, because attention reads slot 0 as padding and a masked NaN is still NaN.
            held = torch.cat([held, held.new_zeros(self.capacity - len(held), *held.shape[1:])])
            self._layers[layer] = held
        return held.index_copy_(0, slots, keys_values)

    def held(self, layer: object) -> Tensor:
        return self._layers[layer]


@dataclass(frozen=True)
class CacheSlots:
    """Where the keys and values of a microbatch's tokens go."""

    pool: KVCache
    slots: Tensor

    def remember(
        self, layer: object, keys_values: Tensor | None, reserved: Tensor | None = None
    ) -> Tensor:
        """Store the new tokens, if there are any, and give all that the layer holds."""
        if keys_values is None:
            return self.pool.held(layer)
        return self.pool.store(layer, self.slots, keys_values, reserved)
