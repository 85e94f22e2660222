"""The few sizes to which microbatches are padded, so that each size needs one CUDA graph."""

from typing import NamedTuple

from megatron_ptune.batching.microbatch import Microbatch

MOST_BUCKETS = 16
_MULTIPLE = 64  # a GPU multiplies this many rows as fast as fewer
_HEADROOM = 1 / 32
_MOST_PADDING = 1 / 10


class Bucket(NamedTuple):
    """How many tokens each run of a microbatch has."""

    source: int
    text: int
    outputs: int

    @staticmethod
    def of(batch: Microbatch) -> "Bucket":
        source = 0 if batch.source is None else len(batch.source.ids)
        return Bucket(source, len(batch.text.ids), len(batch.output_indices))

    @property
    def tokens(self) -> int:
        return self.source + self.text

    def holds(self, other: "Bucket") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


class Buckets:
    """It depends on the microbatches alone, so all the stages of a pipeline choose alike."""

    def __init__(self) -> None:
        self._buckets: list[Bucket] = []

    def choose(self, needed: Bucket) -> Bucket:
        """The smallest that fits. A new one is made if that would be too much padding."""
        is_full = len(self._buckets) == MOST_BUCKETS
        most_tokens = needed.tokens * (1 + _MOST_PADDING) + 2 * _MULTIPLE
        fitting = next((bucket for bucket in self._buckets if bucket.holds(needed)), None)
        if fitting is not None and (is_full or fitting.tokens <= most_tokens):
            return fitting
        bucket = _with_headroom(needed)
        if is_full:
            bucket = Bucket(*map(max, bucket, self._buckets.pop()))
        self._buckets.append(bucket)
        self._buckets.sort(key=lambda bucket: bucket.tokens)
        return bucket


def _with_headroom(needed: Bucket) -> Bucket:
    def rounded_up(size: int) -> int:
        return size + -size % _MULTIPLE

    spare = int(_HEADROOM * needed.tokens)
    source = rounded_up(needed.source + spare) if needed.source else 0
    # Spare outputs cost only the last layer, so they should seldom be what runs out.
    return Bucket(source, rounded_up(needed.text + spare), rounded_up(needed.outputs * 3 // 2))
