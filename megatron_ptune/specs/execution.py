"""How a backbone is asked to compute. None of it changes a result beyond rounding."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RecomputeSpec:
    """Activation recomputation, in Megatron's terms."""

    granularity: Literal["full", "selective"] | None = None
    """None keeps every activation."""
    method: Literal["uniform", "block"] = "uniform"
    layers: int = 1
