"""Every expert's matmul in one call, each on its own run of the rows."""

import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT_BYTES = 16


class GroupedMatrix:
    """Frozen weights, [experts, outputs, inputs]. Both sizes are padded as the kernel needs."""

    def __init__(self, weights: Tensor) -> None:
        _, self._outputs, inputs = weights.shape
        multiple = _ALIGNMENT_BYTES // weights.itemsize
        self._spare_inputs = -inputs % multiple
        padding = 0, self._spare_inputs, 0, -self._outputs % multiple
        self._weights = (F.pad(weights, padding) if any(padding) else weights).contiguous()

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """`ends` has the row at which each expert's end, in int32."""
        if self._spare_inputs:
            inputs = F.pad(inputs, (0, self._spare_inputs))
        return F.grouped_mm(inputs, self._weights.mT, offs=ends)[:, : self._outputs]

    def dense(self) -> Tensor:
        return self._weights
