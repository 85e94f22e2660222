"""The loaded tasks' adapters. Those in use are on the device, stacked for grouped products."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.model.layers.adapter_sites import Site
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.environment import host_memory, local_ranks

Adapter = Mapping[str, Tensor | NDArray[Any]]
"""A task's whole A and B, for the projections that it adapts."""

# The KV cache leaves 30% of what the weights leave of a GPU, which activations need too.
_SHARE_OF_MEMORY = 1 / 8
_RANK_MULTIPLE = 8  # a grouped matmul reads 16 bytes at a time
_NO_ADAPTER = 0


@dataclass(frozen=True)
class HeldAdapters:
    """Some tasks' adapters, as a stage takes them."""

    slots: Mapping[str | None, int] = field(default_factory=dict)
    """Each task's place in the stack. Any other task has the first."""
    factors: Mapping[str, Tensor] = field(default_factory=dict)
    stack: Hashable = None
    """It is the same for as long as the factors keep their shapes and addresses."""
    view: int | None = None
    """If the factors are those of one adapter alone, its slot in that stack."""


class AdapterBank:
    """Holds adapters, and stacks those that are asked for in place of the least recently used.

    A projection's adapters are padded to the highest of their ranks. All ranks use it alike.
    """

    def __init__(self, stage: Stage) -> None:
        """Make it once the weights are loaded, and before the KV cache takes its memory."""
        self._stage, device = stage, stage.runtime.world.device
        self._memory = host_memory() // local_ranks()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._memory = torch.cuda.mem_get_info(device)[0]
        self._adapters: dict[str | None, Adapter] = {}
        self._rank_lists = Counter[tuple[int, ...]]()
        """How many adapters have each list of ranks, which has one for each site."""
        self._ranks: tuple[int, ...] = ()
        self._limit = 0
        """How many adapters the device has memory for."""
        self._stack: dict[str, Tensor] = {}
        self._capacity = self._stacks_made = 0
        self._slots: dict[str | None, int] = {}
        """Those of the stacked tasks, with the least recently used first."""
        self._views: dict[int, dict[str, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._adapters)

    def add(self, task: str, adapter: Adapter) -> None:
        """Keeps a task's adapter, without copying it. All ranks call it together."""
        self._adapters[task] = adapter
        self._rank_lists[self._ranks_of(adapter)] += 1
        self._follow_ranks()

    def remove(self, task: str) -> None:
        """Forgets a task's adapter, if it has one. All ranks call it together."""
        if task in self._adapters:
            self._rank_lists -= Counter([self._ranks_of(self._adapters.pop(task))])
            self._slots.pop(task, None)
            self._follow_ranks()

    def has_room(self, task: str | None, running: Iterable[str | None]) -> bool:
        """Whether any adapter of a task's fits on the device beside those of the running tasks."""
        if task not in self._adapters:
            return True
        stacked = self._adapters.keys() & set(running)
        return task in stacked or len(stacked) < self._limit

    def turns(self, tasks: Sequence[str | None]) -> Iterator[slice]:
        """Yields runs of these rows' tasks, each with adapters that fit on the device together."""
        start, running = 0, set[str | None]()
        for end, task in enumerate(tasks):
            if not self.has_room(task, running):
                yield slice(start, end)
                start, running = end, set()
            running.add(task)
        yield slice(start, len(tasks))

    def hold(self, tasks: Collection[str | None], *, singly: bool = True) -> HeldAdapters:
        """Returns the adapters of these tasks, which last until the next call.

        With `singly`, a task that is asked for alone gets a stack of one, for plain matmuls.
        """
        wanted = [task for task in dict.fromkeys(tasks) if task in self._adapters]
        if not wanted:
            return HeldAdapters()
        if len(self._slots.keys() | wanted) > self._capacity:
            self._grow(len(wanted))
        self._slots |= {task: self._slots.pop(task) for task in wanted if task in self._slots}
        for task in wanted:
            if task not in self._slots:
                self._load(task)
        if singly and len(set(tasks)) == 1:
            slot = self._slots[wanted[0]]
            return HeldAdapters({}, self._view(slot), self._stacks_made, slot)
        slots = {task: self._slots[task] for task in wanted}
        return HeldAdapters(slots, self._stack, self._stacks_made)

    @cached_property
    def _sites(self) -> list[tuple[Site, torch.dtype]]:
        by_linear = self._stage.adapter_sites.items()
        return [(site, linear.weight.dtype) for linear, sites in by_linear for site in sites]

    def _ranks_of(self, adapter: Adapter) -> tuple[int, ...]:
        ranks = (len(adapter.get(site.projection.array_names[0], ())) for site, _ in self._sites)
        return tuple(rank + -rank % _RANK_MULTIPLE for rank in ranks)

    def _follow_ranks(self) -> None:
        ranks = tuple(map(max, zip(*self._rank_lists, strict=True)))
        if ranks != self._ranks:
            self._drop_stack()
            self._ranks = ranks
        # The stages have other shares of an adapter, and must still admit the same requests.
        fitting = self._stage.runtime.world.everyone.all_gather_object(self._slots_that_fit())
        self._limit = max(1, min(fitting))

    def _slots_that_fit(self) -> int:
        size = 1
        for rank, (site, dtype) in zip(self._ranks, self._sites, strict=False):
            size += rank * sum(site.widths) * dtype.itemsize
        return int(_SHARE_OF_MEMORY * self._memory / size)

    def _grow(self, wanted: int) -> None:
        """Starts a larger stack if there is memory for one, with some slots for tasks to come."""
        capacity = max(wanted, min(len(self) * 5 // 4, self._limit))
        if capacity <= self._capacity:
            return
        self._drop_stack()
        device, stack = self._stage.runtime.world.device, dict[str, Tensor]()
        for rank, (site, dtype) in zip(self._ranks, self._sites, strict=True):
            if rank:
                shapes = ((1 + capacity, rank, width) for width in site.widths)
                down, up = (torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
                if device.type == "cpu":  # its products read A an input at a time
                    down = down.view(1 + capacity, -1, rank).mT
                stack |= dict(zip(site.factor_names, (down, up), strict=True))
        self._stack, self._capacity = stack, capacity

    def _drop_stack(self) -> None:
        self._stack, self._views, self._slots = {}, {}, {}
        self._capacity, self._stacks_made = 0, self._stacks_made + 1

    def _load(self, task: str | None) -> None:
        if len(self._slots) == self._capacity:
            del self._slots[next(iter(self._slots))]
        slot = min(set(range(1 + self._capacity)) - {_NO_ADAPTER, *self._slots.values()})
        adapter = self._adapters[task]
        for factor in self._stack.values():
            factor[slot].zero_()
        for site, _ in self._sites:
            if site.projection.array_names[0] in adapter:
                whole = (torch.asarray(adapter[x], copy=True) for x in site.projection.array_names)
                for name, own in zip(site.factor_names, site.factors(*whole), strict=True):
                    self._stack[name][slot, : len(own)].copy_(own)
        self._slots[task] = slot

    def _view(self, slot: int) -> dict[str, Tensor]:
        if slot not in self._views:
            self._views[slot] = {name: x[slot : slot + 1] for name, x in self._stack.items()}
        return self._views[slot]
