"""Exchanges between ranks: tensors on the device's backend, and objects always over gloo."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ptune.utils.errors import UserError

T = TypeVar("T")


class Group:
    """Ranks that work together. In a group of one, every exchange is free."""

    def __init__(self, handle: dist.ProcessGroup, hosts: dist.ProcessGroup | None = None) -> None:
        """`hosts` has the same ranks over gloo. A group of one needs none."""
        self.handle, self.hosts = handle, hosts or handle
        self.rank = handle.rank()
        self.size = handle.size()

    @staticmethod
    def alone() -> "Group":
        return Group(dist.ProcessGroup(dist.HashStore(), 0, 1))

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with the first rank's values."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=0)
        return tensor

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Join the equal slices that the ranks hold."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        slices = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(slices, tensor, group=self.handle)
        return torch.cat(slices, dim)

    def shard(self, whole: Tensor, dim: int | None) -> Tensor:
        """This rank's equal slice along `dim`; all of it when the tensor is not split."""
        return whole if dim is None else whole.chunk(self.size, dim)[self.rank]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def dealt(self, items: Sequence[T]) -> list[T]:
        """This rank's items, when they are dealt out in turn."""
        return list(items[self.rank :: self.size])

    def gather_dealt(self, own: list[T]) -> list[T]:
        """All ranks' results for the items that they were `dealt`, in the items' order."""
        by_rank = self.all_gather_object(own)
        return [by_rank[n % self.size][n // self.size] for n in range(sum(map(len, by_rank)))]

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.hosts, group_dst=0)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """One rank's value, by default the first's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.hosts, group_src=source)
        return values[0]

    def require_same(self, digests: Mapping[str, str]) -> None:
        """Raise UserError if ranks' digests differ. Each reads its own inputs, which must agree."""
        first, *others = self.all_gather_object(dict(digests))
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise UserError(
                        f"Ranks 0 and {rank} differ in {name} ({first.get(name)}; "
                        f"{theirs.get(name)}). Give every rank the same settings and a copy of "
                        "the same files."
                    )

    def wait_for_first(self) -> None:
        """Return once the first rank has come here."""
        self.broadcast_object(None)
