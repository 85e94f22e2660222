"""Whether a fast path gives the plain one's outputs and gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_TOLERANCE = 0.03  # bfloat16's rounding is a tenth of this, and a wrong kernel is far beyond it


class DisagreementError(RuntimeError):
    """The error of a fast path that did not give the plain one's result."""


def outcome(function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """The function's outputs, and then its inputs' gradients.

    The outputs' gradient is seeded, and depends on their shapes alone. One made from their values
    would magnify the rounding by which two right kernels differ.
    """
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
    generator = torch.Generator().manual_seed(0)
    given = [0.1 * torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, given)]


def require_agreement(
    name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = _TOLERANCE
) -> None:
    """Raises DisagreementError unless what was found is within the tolerance of the expected."""
    for ours, plain in zip(found, expected, strict=True):
        if not (ours.float() - plain.float()).norm() <= tolerance * plain.float().norm():
            raise DisagreementError(f"{name} gave another result than the plain path")
