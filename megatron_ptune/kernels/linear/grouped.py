"""Every expert's matmul in one call, each on its own run of the rows, in any weight format."""

from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear.published import GroupedRows, StackedRows
from megatron_ptune.kernels.linear.quantized import HeldRows, QuantizedRows

_ALIGNMENT_BYTES = 16

RowsT = TypeVar("RowsT", QuantizedRows, GroupedRows)


def grouped_matmul_waits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch has no kernel for it on this GPU, and so reads the ends on the host."""
    major, _ = torch.cuda.get_device_capability(device)
    has_kernel = torch.version.hip is None and major in (9, 10)
    return not (has_kernel and dtype == torch.bfloat16)


class GroupedMatrix:
    """Frozen weights, [experts, outputs, inputs]."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """Multiplies each expert's run of the inputs. `ends` has where each run ends, in int32."""
        return _GroupedMatmul.apply(inputs, ends, self)

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        weights, ends = self._in_use(len(inputs), ends)
        product = F.grouped_mm(_aligned(inputs, 1), _aligned(weights, 2).mT, offs=ends)
        return product[:, : weights.shape[1]]

    def backward(self, gradient: Tensor, ends: Tensor) -> Tensor:
        weights, ends = self._in_use(len(gradient), ends)
        product = F.grouped_mm(_aligned(gradient, 1), _aligned(weights, 2), offs=ends)
        return product[:, : weights.shape[2]]

    def dense(self) -> Tensor:
        return self._weights

    def _in_use(self, count: int, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The weights that serve that many rows, and their ends."""
        return self.dense(), ends


class _GroupedMatmul(torch.autograd.Function):
    """The grouped matmul. Autograd's own would keep quantised weights expanded between passes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, ends: Tensor, matrix: GroupedMatrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(ends)
        return matrix.forward(inputs, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matrix.backward(gradient, *ctx.saved_tensors), None, None


def _aligned(values: Tensor, dims: int) -> Tensor:
    """The values with their last `dims` padded for the kernel. Published sizes seldom need it."""
    multiple = _ALIGNMENT_BYTES // values.itemsize
    padding = [x for size in values.shape[::-1][:dims] for x in (0, -size % multiple)]
    return (F.pad(values, padding) if any(padding) else values).contiguous()


class QuantizedGroups(GroupedMatrix, Generic[RowsT]):
    """The experts' quantised weights, which are expanded for each grouped matmul."""

    def __init__(self, rows: RowsT, experts: int, dtype: torch.dtype) -> None:
        """`rows` has one expert's after another's."""
        super().__init__(rows.codes.unflatten(0, (experts, -1)))
        self.rows: RowsT = rows
        self.experts, self.dtype = experts, dtype

    def dense(self) -> Tensor:
        return self._expanded(self.rows).unflatten(0, (self.experts, -1))

    def _in_use(self, count: int, ends: Tensor) -> tuple[Tensor, Tensor]:
        """With as few rows as in decoding, most experts have none, and are left as they are."""
        if not 0 < count < self.experts:
            return self.dense(), ends
        experts, ends = _groups_with_rows(count, ends)
        chosen = self.rows.chosen(
            lambda x: x.unflatten(0, (self.experts, -1))[experts].flatten(0, 1)
        )
        return self._expanded(chosen).unflatten(0, (len(experts), -1)), ends

    def _expanded(self, rows: RowsT) -> Tensor:
        return rows.expanded(self.dtype)


class StackedGroups(GroupedMatrix):
    """Experts whose codes differ in kind or in column order, and are expanded one at a time."""

    def __init__(self, rows: StackedRows, experts: int, dtype: torch.dtype) -> None:
        super().__init__(rows.codes)
        self.rows, self._dtype, count = rows, dtype, len(rows.parts) // experts
        self._experts = [StackedRows(rows.parts[n * count :][:count]) for n in range(experts)]

    def dense(self) -> Tensor:
        return torch.stack([expert.expanded(self._dtype) for expert in self._experts])

    def _in_use(self, count: int, ends: Tensor) -> tuple[Tensor, Tensor]:
        if not (count and ends.is_cpu):  # a host would wait to learn which experts have rows
            return self.dense(), ends
        numbers, ends = _groups_with_rows(count, ends)
        experts = (self._experts[number] for number in numbers.tolist())
        return torch.stack([expert.expanded(self._dtype) for expert in experts]), ends


def quantized_groups(rows: HeldRows, experts: int, dtype: torch.dtype) -> GroupedMatrix:
    """Returns the matrix that holds the experts' codes."""
    if isinstance(rows, QuantizedRows):
        return QuantizedGroups[QuantizedRows](rows, experts, dtype)
    if isinstance(rows, GroupedRows):
        return QuantizedGroups[GroupedRows](rows, experts, dtype)
    assert isinstance(rows, StackedRows)
    return StackedGroups(rows, experts, dtype)


def _groups_with_rows(count: int, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The expert of each group, and its end."""
    if ends.device.type == "cpu":
        experts = ends.diff(prepend=ends.new_zeros(1)).nonzero()[:, 0]
        return experts, ends[experts]
    # The host would have to wait to learn how many experts have rows, so each row is a group.
    own_ends = torch.arange(1, count + 1, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, own_ends), own_ends
