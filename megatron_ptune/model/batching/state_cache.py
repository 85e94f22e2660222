"""Recurrent layers' states that outlive a step. Unlike keys, one stands for a whole prefix."""

import torch
from torch import Tensor

from megatron_ptune.kernels.recurrence.mixing import States

# Slot 0 is never given out. It has zeros, for a CUDA graph's padding.
_RESERVED_SLOTS = 1


class StateCache:
    """The recurrent states of all layers, by slot. The tensors grow, up to `size` slots."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.capacity = 0
        """The slots that have their memory, or get it when a layer is next used."""
        self._free: list[int] = []
        self._layers: dict[int, States] = {}

    @property
    def slots_in_use(self) -> int:
        return self.capacity - len(self._free)

    @property
    def is_full(self) -> bool:
        return self.slots_in_use == self.size

    def grow(self, wanted: int) -> None:
        """Makes room for at least that many slots, as far as the size allows."""
        capacity = max(self.capacity, min(self.size, wanted))
        self._free += range(self.capacity + _RESERVED_SLOTS, capacity + _RESERVED_SLOTS)
        self.capacity = capacity

    def allocate(self) -> int:
        assert not self.is_full
        if not self._free:
            self.grow(1 + self.capacity * 3 // 2)
        return self._free.pop()

    def free(self, slot: int) -> None:
        self._free.append(slot)

    def layer(self, layer: int) -> States:
        """Returns all the slots of a layer that has been written to."""
        held = self._layers[layer]
        if missing := self.capacity + _RESERVED_SLOTS - len(held.matrices):
            grown = (torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) for x in held)
            held = self._layers[layer] = States(*grown)
        return held

    def write(self, layer: int, slots: Tensor, states: States) -> None:
        self._layers.setdefault(layer, States(*(x[:0] for x in states)))
        for target, values in zip(self.layer(layer), states, strict=True):
            target.index_copy_(0, slots, values)

    def read(self, layer: int, slots: Tensor) -> States:
        return States(*(x.index_select(0, slots) for x in self.layer(layer)))

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Gives slots the states that others have, in all layers."""
        for layer in self._layers:
            self.write(layer, targets, self.read(layer, sources))
