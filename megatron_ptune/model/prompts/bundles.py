"""Tasks' parts in a few tensors, since an operator for each of an adapter's hundreds is slow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_ptune.model.methods.method import ArraySpec


class Bundle(NamedTuple):
    """Arrays of one task that differ only in their names and layers."""

    task: str
    names: tuple[str, ...]
    spec: ArraySpec
    """That of the first."""


class BundledParts(Mapping[str, Mapping[str, Tensor]]):
    """Each task's parts, as views of one tensor for each bundle: [arrays, *their shape]."""

    def __init__(
        self, tasks: Sequence[str], bundles: Sequence[Bundle], tensors: Sequence[Tensor]
    ) -> None:
        self._tasks, self.bundles, self.tensors = tasks, bundles, tensors

    def __getitem__(self, task: str) -> Mapping[str, Tensor]:
        return self._parts[task]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        """Returns the same bundles with other values."""
        return type(self)(self._tasks, self.bundles, tensors)

    def only(self, is_wanted: Callable[[Bundle], bool]) -> Self:
        """Returns some of the bundles."""
        kept = [number for number, bundle in enumerate(self.bundles) if is_wanted(bundle)]
        bundles, tensors = [self.bundles[n] for n in kept], [self.tensors[n] for n in kept]
        return type(self)(self._tasks, bundles, tensors)

    def as_leaves(self) -> Self:
        """Returns the same values, cut off from their history, to gather a gradient."""
        return self.with_tensors([x.detach().requires_grad_() for x in self.tensors])

    @cached_property
    @torch.enable_grad()  # a pass without gradients may be the first to ask
    def _parts(self) -> dict[str, dict[str, Tensor]]:
        parts: dict[str, dict[str, Tensor]] = {task: {} for task in self._tasks}
        for bundle, tensor in zip(self.bundles, self.tensors, strict=True):
            parts[bundle.task].update(zip(bundle.names, tensor.unbind(), strict=True))
        return parts
