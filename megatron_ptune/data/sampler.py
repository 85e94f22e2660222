"""Which rows make up each step: a pure function of the seed and the samples consumed."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.marks import Free, Key
from megatron_ptune.utils.seeds import derive_seed

_TURNS_IN_A_ROUND = 100_000
_WEIGHTS = Key("model.data.train_weights", lambda blend: [weight for _, weight in blend])
_GROUP_SIZE = Key("model.data.group_size", lambda size: size if size > 1 else None)


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """The order of a run's rows. Epochs follow each other in one stream, cut into batches."""

    rows: Free[int]
    seed: Annotated[int, Key("model.seed")]
    batch_size: Annotated[int, Key("model.global_batch_size")]
    ramp: Annotated[tuple[int, int, int] | None, Key("model.rampup_batch_size")] = None
    """Start, increment, and the samples over which the batch grows to its full size."""
    shuffle: Annotated[bool, Key("model.data.shuffle")] = True
    max_epochs: Free[int | None] = None
    blend: Annotated[tuple[tuple[int, float], ...], _WEIGHTS] = ()
    """The size and weight of each source, if they are weighted. Their rows follow each other."""
    group_size: Annotated[int, _GROUP_SIZE] = 1
    """The most rows of one family that are put next to each other."""
    families: Free[NDArray[np.int64] | None] = field(default=None, compare=False)
    """A label for each row, if they are grouped."""

    def batch(self, consumed_samples: int) -> list[int]:
        """Returns the rows of the step that starts here. The run's last batch may be short."""
        end = consumed_samples + self._size_at(consumed_samples)
        samples = range(consumed_samples, end)
        if not self.blend:
            return [self._row(sample, range(self.rows)) for sample in samples]
        bounds = accumulate((size for size, _ in self.blend), initial=0)
        sources = list(starmap(range, pairwise(bounds)))
        return [self._row(turn, sources[n], n) for n, turn in map(self._turn, samples)]

    def count_steps(self, max_steps: int | None) -> int:
        """Returns the length of a run that ends at `max_steps` or `max_epochs`, if sooner."""
        if self.max_epochs is None:
            assert max_steps is not None
            return max_steps
        steps = consumed_samples = 0
        while steps != max_steps and (size := self._size_at(consumed_samples)):
            if size == self.batch_size:  # any ramp is over, and the rest may be too many to walk
                steps += -((consumed_samples - self.max_epochs * self.rows) // size)
                return steps if max_steps is None else min(steps, max_steps)
            steps, consumed_samples = steps + 1, consumed_samples + size
        return steps

    def _row(self, sample: int, rows: range, *source: int) -> int:
        epoch, place = divmod(sample, len(rows))
        if not self.shuffle:
            return rows[place]
        # Only each source's latest epoch is held.
        if source not in self._orders or self._orders[source][0] != epoch:
            seed = derive_seed(self.seed, "epoch", epoch, *source)
            self._orders[source] = epoch, self._order(seed, rows)
        return rows[self._orders[source][1][place]]

    def _order(self, seed: int, rows: range) -> NDArray[np.int64]:
        # NumPy keeps a bit generator's raw stream stable across versions, but not its shuffle.
        keys = np.random.PCG64(seed).random_raw(len(rows))
        if self.families is not None:
            keys = _keys_of_groups(keys, self.families[rows.start : rows.stop], self.group_size)
        return np.argsort(keys, kind="stable")

    def _turn(self, sample: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source has given before it."""
        sources, turns, quotas = self._round
        rounds, place = divmod(sample, len(sources))
        return int(sources[place]), rounds * quotas[sources[place]] + int(turns[place])

    @cached_property
    def _round(self) -> tuple[NDArray[np.int64], NDArray[np.int64], list[int]]:
        """One round of turns, with each source's spread evenly, so that every batch is a blend."""
        total = sum(weight for _, weight in self.blend)
        quotas = [max(1, round(_TURNS_IN_A_ROUND * weight / total)) for _, weight in self.blend]
        sources = np.repeat(np.arange(len(quotas)), quotas)
        turns = np.concatenate([np.arange(quota) for quota in quotas])
        order = np.argsort((turns + 0.5) / np.array(quotas)[sources], kind="stable")
        return sources[order], turns[order], quotas

    @cached_property
    def _orders(self) -> dict[tuple[int, ...], tuple[int, NDArray[np.int64]]]:
        return {}

    def _size_at(self, consumed_samples: int) -> int:
        size = self.batch_size
        if self.ramp is not None:
            start, increment, samples = self.ramp
            increments = (self.batch_size - start) // increment
            size = min(size, start + increment * (consumed_samples * increments // samples))
        if self.max_epochs is not None:
            size = min(size, max(0, self.max_epochs * self.rows - consumed_samples))
        return size


def _keys_of_groups(
    keys: NDArray[np.uint64], families: NDArray[np.int64], size: int
) -> NDArray[np.uint64]:
    """Deals each family into even groups at random, and gives all rows of a group the same key."""
    rows = np.lexsort((keys, families))
    _, firsts, counts = np.unique(families[rows], return_index=True, return_counts=True)
    firsts, counts = firsts.repeat(counts), counts.repeat(counts)
    groups = firsts + (np.arange(len(rows)) - firsts) * -(-counts // size) // counts
    _, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
    # That of its first row in the file. Its least key would bring large groups forward.
    shared = np.empty_like(keys)
    shared[rows] = keys[np.minimum.reduceat(rows, starts)].repeat(sizes)
    return shared
