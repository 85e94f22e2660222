"""The sizes in which the Triton attention kernel's programs work."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern


class Block(NamedTuple):
    """How many query heads and keys a program holds at once, and how it is launched."""

    query_heads: int
    keys: int
    warps: int = 4
    stages: int = 3
    """Triton's pipeline stages. With under three, each turn would wait for its keys' indices."""


@dataclass(frozen=True)
class BlockConfig:
    """The blocks of the three programs.

    They fit an L40's shared memory. The first two take the same items, and so have the same number
    of query heads.
    """

    attend: Block
    query_gradient: Block
    key_gradient: Block

    @classmethod
    def of(cls, pattern: AttentionPattern) -> Self:
        if pattern.dtype.itemsize > 2:
            size = 32 if pattern.head_size <= 64 else 16
            return cls(*[Block(size, size, stages=2)] * 3)
        if pattern.head_size <= 64:
            return cls(Block(64, 64), Block(64, 64), Block(32, 64))
        if pattern.head_size <= 128:
            keys = 64 if pattern.bias_factor is None else 32
            return cls(Block(64, keys), Block(64, 32), Block(32, 64))
        return cls(Block(64, 16, warps=8), Block(64, 16, warps=8), Block(16, 64, warps=8))
