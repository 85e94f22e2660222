"""Which rows make up each step: a pure function of the seed and the samples consumed."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Epochs follow each other in one stream, which batches cut across."""

    rows: int
    seed: int
    batch_size: int
    ramp: tuple[int, int, int] | None = None
    """Start, increment, and the samples over which the batch grows to its full size."""
    shuffle: bool = True
    max_epochs: int | None = None

    def batch(self, consumed_samples: int) -> list[int]:
        """The rows of the step that starts here. The last epoch's last batch may be short."""
        end = consumed_samples + self._size_at(consumed_samples)
        places = (divmod(sample, self.rows) for sample in range(consumed_samples, end))
        if not self.shuffle:
            return [place for _, place in places]
        return [int(_order(self.seed, epoch, self.rows)[place]) for epoch, place in places]

    def count_steps(self, max_steps: int | None) -> int:
        """The length of a run that ends at `max_steps` or `max_epochs`, whichever comes first."""
        if self.max_epochs is None:
            assert max_steps is not None
            return max_steps
        steps = consumed_samples = 0
        while steps != max_steps and (size := self._size_at(consumed_samples)):
            steps, consumed_samples = steps + 1, consumed_samples + size
        return steps

    def _size_at(self, consumed_samples: int) -> int:
        size = self.batch_size
        if self.ramp is not None:
            start, increment, samples = self.ramp
            increments = (self.batch_size - start) // increment
            size = min(size, start + increment * (consumed_samples * increments // samples))
        if self.max_epochs is not None:
            size = min(size, max(0, self.max_epochs * self.rows - consumed_samples))
        return size


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    # NumPy keeps a bit generator's raw stream stable across versions, but not its shuffle.
    keys = np.random.PCG64(derive_seed(seed, "epoch", epoch)).random_raw(rows)
    return np.argsort(keys, kind="stable")
