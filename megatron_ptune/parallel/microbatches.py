"""Dividing a global batch among replicas and microbatches, as megatron-core's calculator says.

`assign_rows` alone sets it, for each batch that it divides. So a ramp-up, a short last batch and a
validation batch of another size all leave nothing to restore.
"""

import math
from collections.abc import Sequence

import numpy as np

from megatron_ptune.parallel.megatron_core import num_microbatches_calculator as calculator
from megatron_ptune.parallel.world import World

Families = Sequence[tuple[list[int], int]]
"""Rows that should stay together, and the tokens that each saves beside another of them."""


def assign_rows(
    world: World, lengths: Sequence[int], micro_rows: int, families: Families = ()
) -> list[list[int]]:
    """The indices of the rows in each of this replica's microbatches; some may be empty.

    The calculator takes only batches that divide evenly, so it is told the next size that does.
    Packed microbatches just leave the surplus places empty.
    """
    count, capacity = _count_and_size(world, len(lengths), micro_rows)
    calculator.reconfigure_num_microbatches_calculator(
        rank=world.everyone.rank,
        rampup_batch_size=None,
        global_batch_size=count * capacity,
        micro_batch_size=capacity,
        data_parallel_size=world.data.size,
    )
    microbatches = calculator.get_num_microbatches() * world.data.size
    return _balanced(lengths, microbatches, capacity, families)[world.data.rank :: world.data.size]


def heaviest_microbatch(world: World, lengths: Sequence[int], micro_rows: int) -> list[int]:
    """The indices of the rows in the microbatch, of any replica, that has the most tokens."""
    microbatches = _balanced(lengths, *_count_and_size(world, len(lengths), micro_rows))
    return max(microbatches, key=lambda rows: sum(lengths[row] for row in rows))


def _count_and_size(world: World, global_rows: int, micro_rows: int) -> tuple[int, int]:
    """How many microbatches all replicas have together, and the most rows of each."""
    count = world.data.size * math.ceil(global_rows / (world.data.size * micro_rows))
    return count, math.ceil(global_rows / count)


def _balanced(
    lengths: Sequence[int], count: int, capacity: int, families: Families = ()
) -> list[list[int]]:
    """Evens out tokens: each family, the heaviest first, goes to the lightest microbatch with room.

    By default every row is a family. One is divided if it fits nowhere, or would make a microbatch
    heavier than any is without families, since memory is planned for that.
    """

    def tokens(rows: list[int], shared: int) -> int:
        return sum(lengths[row] for row in rows) - shared * (len(rows) - 1)

    microbatches: list[list[int]] = [[] for _ in range(count)]
    loads, rooms = np.zeros(count), np.full(count, capacity)
    without = _balanced(lengths, count, capacity) if families else []
    limit = max((tokens(rows, 0) for rows in without), default=math.inf)
    families = families or [([row], 0) for row in range(len(lengths))]
    for rows, shared in sorted(families, key=lambda family: -tokens(*family)):
        while rows:
            size = min(len(rows), rooms.max())
            number = np.where(rooms >= size, loads, np.inf).argmin()
            while size > 1 and loads[number] + tokens(rows[:size], shared) > limit:
                size -= 1
            microbatches[number] += rows[:size]
            loads[number] += tokens(rows[:size], shared)
            rooms[number] -= size
            rows = rows[size:]
    return microbatches
