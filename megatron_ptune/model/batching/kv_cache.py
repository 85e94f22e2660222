"""The KV cache: keys and values that outlive a step, in pages of one token, which are called slots.

Attention names its keys by slot, so a sequence's slots need not be neighbours, and sequences can
share some. A slot holds a decoder's token for self-attention, or an encoder's for cross-attention.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.attention.plan import DecodePlan, Indices
from megatron_ptune.kernels.transfer import to_device

# Slot 0 is never given out. It takes the keys and values of a CUDA graph's padding.
_RESERVED_SLOTS = 1
_FIRST_TABLE_SHAPE = 32, 256


class KVCache:
    """The keys and values of all layers, by slot. The tensors grow, up to `size` slots."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.capacity = 0
        """The slots that have their memory, or get it in the next `write`."""
        self._free: list[int] = []
        self._layers: dict[int, Tensor] = {}

    @property
    def slots_in_use(self) -> int:
        return self.capacity - len(self._free)

    def grow(self, capacity: int) -> None:
        self._free[:0] = reversed(
            range(self.capacity + _RESERVED_SLOTS, capacity + _RESERVED_SLOTS)
        )
        self.capacity = capacity

    def allocate(self, count: int) -> Indices:
        needed = self.slots_in_use + count
        assert needed <= self.size
        if needed > self.capacity:
            self.grow(min(self.size, max(needed, self.capacity * 3 // 2)))
        return np.array([self._free.pop() for _ in range(count)], np.int64)

    def free(self, slots: Indices) -> None:
        self._free += slots[::-1].tolist()

    def write(self, layer: int, slots: Tensor, keys_values: Tensor) -> None:
        """Store `keys_values`, [tokens, 2, key heads, head size], in the given slots."""
        held = self._layers.get(layer, keys_values[:0])
        if missing := self.capacity + _RESERVED_SLOTS - len(held):
            held = self._layers[layer] = F.pad(held, (0, 0, 0, 0, 0, 0, 0, missing))
        held.index_copy_(0, slots, keys_values)

    def read(self, layer: int) -> Tensor:
        """Returns a layer's whole cache, [slots, 2, key heads, head size]."""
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


class SlotTable:
    """The page table: a line for each branch of a decoding sequence, with its slots in order.

    It is kept on both the host and the device. On a CPU the two are the same memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: Indices = np.zeros(_FIRST_TABLE_SHAPE, np.int64)
        self._on_device = to_device(self._slots, device)
        self._free_lines = list(range(len(self._slots)))

    def add_line(self, slots: Indices) -> int:
        if not self._free_lines:
            self.make_room(2 * len(self._slots), 0)
        line = self._free_lines.pop()
        self.write(np.full(len(slots), line), np.arange(len(slots)), slots)
        return line

    def free_line(self, line: int) -> None:
        self._free_lines.append(line)

    def write(self, lines: Indices, positions: Indices, slots: Indices) -> None:
        self.make_room(0, int(positions.max()) + 1)
        self._slots[lines, positions] = slots
        if self._device.type != "cpu":
            given = to_device(np.stack([lines, positions, slots]), self._device)
            self._on_device[given[0], given[1]] = given[2]

    def copy(self, lines: Indices, sources: Indices, length: int) -> None:
        """Gives each line the first slots of its source, as they were before any copy."""
        self._slots[lines, :length] = self._slots[sources, :length]
        if self._device.type != "cpu":
            given = to_device(np.stack([lines, sources]), self._device)
            self._on_device[given[0], :length] = self._on_device[given[1], :length]

    def plan(self, lines: Indices, lengths: Indices, global_keys: Indices) -> DecodePlan:
        """Returns the plan of a decoding step, which holds until the table next grows."""
        return DecodePlan(self._slots, self._on_device, lines, lengths, global_keys)

    def make_room(self, lines: int, length: int) -> None:
        """Grow, if need be, to hold that many lines of that length."""
        old_lines, old_width = self._slots.shape
        if lines <= old_lines and length <= old_width:
            return
        width = max(old_width, 1 << (length - 1).bit_length())
        self._free_lines += range(old_lines, lines)
        padding = (0, max(0, lines - old_lines)), (0, width - old_width)
        self._slots = np.pad(self._slots, padding)
        self._on_device = to_device(self._slots, self._device)
