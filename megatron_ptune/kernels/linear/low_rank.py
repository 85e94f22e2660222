"""A frozen matmul plus low-rank updates, where each token has one of several adapters."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.joining import joined
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.grouped import GroupedMatrix, grouped_matmul_waits

# Up to this many, multiplying by them all costs a GPU less than sorting the tokens.
_FEW_ADAPTERS = 4


class Update(NamedTuple):
    """Every adapter's change to some adjacent outputs of a matrix."""

    down: Tensor
    """A: [adapters, rank, inputs]."""
    up: Tensor
    """B transposed: [adapters, rank, outputs]."""
    columns: slice


class Routing:
    """Which adapter each token has, with what the products derive from that for all layers."""

    def __init__(self, slots: Tensor, adapters: int) -> None:
        self.slots, self.adapters = slots, adapters
        self._bags: dict[int, tuple[Tensor, Tensor]] = {}

    def only_own(self, inner: Tensor) -> Tensor:
        """Returns [tokens, adapters × rank] with zeros for all but each token's own adapter."""
        if self.adapters == 1:
            return inner
        return inner.unflatten(1, (self.adapters, -1)).where(self._is_own, 0).flatten(1)

    def bags(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens' rows in a table of `count` for each adapter, and their offsets."""
        if count not in self._bags:
            rows = (self.slots[:, None] * count + torch.arange(count)).flatten().int()
            self._bags[count] = rows, torch.arange(0, len(rows), count, dtype=torch.int32)
        return self._bags[count]

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts tokens by adapter, its inverse, and where each adapter's end."""
        slots, order = self.slots.sort(stable=True)
        ends = torch.searchsorted(slots, self._numbers, right=True, out_int32=True)
        return order, order.argsort(), ends

    @cached_property
    def _is_own(self) -> Tensor:
        return (self.slots[:, None] == self._numbers)[:, :, None]

    @property
    def _numbers(self) -> Tensor:
        return torch.arange(self.adapters, device=self.slots.device)


def adapted_matmul(
    matrix: FrozenMatrix,
    inputs: Tensor,
    bias: Tensor | None,
    updates: Sequence[Update],
    routing: Routing,
) -> Tensor:
    """Returns the matrix's outputs, with the updates of each token's adapter added."""
    if torch.is_grad_enabled():
        down = joined([update.down.flatten(0, 1) for update in updates])
        ups, columns = [x.up.flatten(0, 1) for x in updates], [x.columns for x in updates]
        return _AdaptedMatmul.apply(inputs, bias, matrix, routing, columns, down, *ups)
    outputs = matrix(inputs, bias)
    if routing.adapters > 1 and inputs.device.type == "cpu":
        _add_looked_up(outputs, inputs, updates, routing)
    elif routing.adapters > _FEW_ADAPTERS and not grouped_matmul_waits(inputs.device, inputs.dtype):
        _add_grouped(outputs, inputs, updates, routing)
    else:
        for down, up, span in updates:
            inner = routing.only_own(F.linear(inputs, down.flatten(0, 1)))
            outputs[:, span].addmm_(inner, up.flatten(0, 1))
    return outputs


def _add_grouped(
    outputs: Tensor, inputs: Tensor, updates: Sequence[Update], routing: Routing
) -> None:
    order, inverse, ends = routing.groups
    in_order = inputs.index_select(0, order)
    for down, up, columns in updates:
        inner = GroupedMatrix(down).forward(in_order, ends)
        outputs[:, columns] += GroupedMatrix(up).backward(inner, ends).index_select(0, inverse)


def _add_looked_up(
    outputs: Tensor, inputs: Tensor, updates: Sequence[Update], routing: Routing
) -> None:
    """A CPU's grouped matmul is a loop over the groups, where this is one call for a factor.

    A vector times a matrix is a weighted sum of the matrix's rows, which is an embedding bag.
    """
    for down, up, columns in updates:
        outputs[:, columns] += _row_sums(_row_sums(inputs, down.mT, routing), up, routing)


def _row_sums(vectors: Tensor, matrices: Tensor, routing: Routing) -> Tensor:
    (rows, offsets), table = routing.bags(matrices.shape[1]), matrices.flatten(0, 1)
    return F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=vectors.flatten())


class _AdaptedMatmul(torch.autograd.Function):
    """Multiplies by all the adapters, side by side, and reads the inputs once for all updates.

    Both passes add in place, where autograd would copy the outputs for each update.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        bias: Tensor | None,
        matrix: FrozenMatrix,
        routing: Routing,
        columns: Sequence[slice],
        down: Tensor,
        *ups: Tensor,
    ) -> Tensor:
        outputs, kept = matrix(inputs, bias), []
        by_update = F.linear(inputs, down).split([len(up) for up in ups], dim=1)
        for inner, up, span in zip(map(routing.only_own, by_update), ups, columns, strict=True):
            outputs[:, span].addmm_(inner, up)
            kept += [inner, up]
        ctx.matrix, ctx.routing, ctx.columns = matrix, routing, columns
        ctx.save_for_backward(inputs, down, *kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, *kept = ctx.saved_tensors
        by_inners, by_ups = [], []
        for inner, up, span in zip(kept[::2], kept[1::2], ctx.columns, strict=True):
            by_inners.append(ctx.routing.only_own(F.linear(gradient[:, span], up)))
            by_ups.append(inner.T @ gradient[:, span])
        by_inner, by_inputs = joined(by_inners, dim=1), None
        if ctx.needs_input_grad[0]:
            by_inputs = ctx.matrix.backward(gradient).addmm_(by_inner, down)
        return by_inputs, None, None, None, None, by_inner.T @ inputs, *by_ups
