"""Dividing a global batch among replicas and microbatches, through megatron-core's calculator."""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megatron_ptune.parallel.megatron_core import num_microbatches_calculator as calculator
from megatron_ptune.parallel.world import World


def configure_microbatches(world: World, global_rows: int, micro_rows: int) -> None:
    """Set the calculator for a batch of any size, with at most `micro_rows` a microbatch.

    It takes only batches that divide evenly, so it is told the next size that does. Packed
    microbatches just leave the surplus places empty.
    """
    replicas = world.data.size
    count = math.ceil(global_rows / (replicas * micro_rows))
    micro_rows = math.ceil(global_rows / (replicas * count))
    _set_calculator(world, count * micro_rows * replicas, micro_rows)


@contextmanager
def calculator_restored(world: World) -> Iterator[None]:
    """Put back the calculator's training sizes after validation has changed them."""
    sizes = calculator.get_current_global_batch_size(), calculator.get_micro_batch_size()
    try:
        yield
    finally:
        _set_calculator(world, *sizes)


def deal_rows(world: World, lengths: Sequence[int]) -> list[list[int]]:
    """The indices of the rows in each of this replica's microbatches; some may be empty.

    The longest row goes first, to the lightest microbatch with room, which evens out the tokens.
    """
    capacity = calculator.get_micro_batch_size()
    hands: list[list[int]] = [
        [] for _ in range(calculator.get_num_microbatches() * world.data.size)
    ]
    open_hands = [(0, number) for number in range(len(hands))]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        tokens, number = heapq.heappop(open_hands)
        hands[number].append(row)
        if len(hands[number]) < capacity:
            heapq.heappush(open_hands, (tokens + lengths[row], number))
    return hands[world.data.rank :: world.data.size]


def _set_calculator(world: World, global_rows: int, micro_rows: int) -> None:
    calculator.reconfigure_num_microbatches_calculator(
        rank=world.everyone.rank,
        rampup_batch_size=None,
        global_batch_size=global_rows,
        micro_batch_size=micro_rows,
        data_parallel_size=world.data.size,
    )
