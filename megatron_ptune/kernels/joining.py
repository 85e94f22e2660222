"""Concatenation that costs nothing where there is nothing to join."""

from collections.abc import Sequence

import torch
from torch import Tensor


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenates as `torch.cat` does, but does not copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
