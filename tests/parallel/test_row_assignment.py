import math
from itertools import chain
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.parallel.microbatches import assign_rows


def replica(rank=0, size=1):
    """All that is read of a world."""
    group = SimpleNamespace(rank=rank, size=size)
    return SimpleNamespace(data=group, everyone=group)


def assigned(lengths, micro_rows, world):
    return assign_rows(world, lengths, micro_rows)


@given(
    lengths=st.lists(st.integers(1, 500), min_size=1, max_size=40),
    micro_rows=st.integers(1, 9),
    replicas=st.integers(1, 4),
)
def test_every_row_is_in_one_microbatch_and_replicas_have_equally_many(
    lengths, micro_rows, replicas
):
    by_replica = [assigned(lengths, micro_rows, replica(x, replicas)) for x in range(replicas)]
    microbatches = list(chain.from_iterable(by_replica))
    assert sorted(chain.from_iterable(microbatches)) == list(range(len(lengths)))
    assert max(map(len, microbatches)) <= micro_rows
    assert set(map(len, by_replica)) == {math.ceil(len(lengths) / (replicas * micro_rows))}


def test_the_tokens_are_evened_out():
    lengths = [9, 8, 7, 3, 2, 1]
    microbatches = assigned(lengths, 2, replica())
    assert [sum(lengths[row] for row in rows) for rows in microbatches] == [10, 10, 10]


def test_a_full_microbatch_takes_no_more_however_light_it_is():
    assert assigned([1, 100, 1, 1], 2, replica()) == [[1, 3], [0, 2]]


def test_a_replica_without_rows_still_has_a_microbatch():
    assert [assigned([5], 4, replica(rank, 2)) for rank in range(2)] == [[[0]], [[]]]


def test_a_batch_of_another_size_between_two_changes_neither():
    before = assigned([4, 3, 2, 1], 1, replica())
    assert assigned([1] * 9, 9, replica()) == [list(range(9))]
    assert assigned([4, 3, 2, 1], 1, replica()) == before == [[0], [1], [2], [3]]


def test_a_family_stays_on_one_replica_unless_it_fits_none():
    families = [([0, 2, 4], 90), ([1, 3], 90), ([5], 0)]
    assigned = [assign_rows(replica(x, 2), [100] * 6, 3, families) for x in range(2)]
    assert assigned == [[[0, 2, 4]], [[1, 3, 5]]]
    assert assign_rows(replica(), [100] * 4, 2, [([0, 1, 2], 90), ([3], 0)]) == [[0, 1], [2, 3]]


def test_a_heavy_family_is_divided_rather_than_outweigh_the_others():
    families = [([0, 1, 2, 3], 60), *(([row], 0) for row in range(4, 16))]
    microbatches = assign_rows(replica(), [100] * 4 + [5] * 12, 4, families)
    assert [sum(row < 4 for row in rows) for rows in microbatches] == [1] * 4
