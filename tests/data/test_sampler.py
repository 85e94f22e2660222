from collections import Counter
from functools import partial
from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.data.sampler import Sampler


def batches(sampler, max_steps=None):
    result, consumed = [], 0
    for _ in range(sampler.count_steps(max_steps)):
        result.append(sampler.batch(consumed))
        consumed += len(result[-1])
    return result


@given(
    rows=st.integers(1, 40), size=st.integers(1, 50), epochs=st.integers(1, 4), seed=st.integers()
)
def test_every_row_comes_once_an_epoch(rows, size, epochs, seed):
    steps = batches(Sampler(rows=rows, seed=seed, batch_size=size, max_epochs=epochs))
    stream = [row for batch in steps for row in batch]
    assert len(stream) == epochs * rows
    assert all(len(batch) == size for batch in steps[:-1])
    for start in range(0, len(stream), rows):
        assert sorted(stream[start : start + rows]) == list(range(rows))


@given(consumed=st.integers(0, 200), size=st.integers(1, 20))
def test_a_batch_depends_on_the_samples_consumed_and_not_on_earlier_batches(consumed, size):
    stream = Sampler(rows=13, seed=5, batch_size=220).batch(0)
    assert Sampler(rows=13, seed=5, batch_size=size).batch(consumed) == stream[consumed:][:size]


def test_each_epoch_and_each_seed_has_its_own_order():
    orders = [
        Sampler(rows=30, seed=seed, batch_size=30).batch(c) for seed in (1, 2) for c in (0, 30)
    ]
    assert len({tuple(order) for order in [*orders, range(30)]}) == 5


def test_without_shuffling_rows_come_in_file_order():
    assert Sampler(rows=3, seed=1, batch_size=5, shuffle=False).batch(1) == [1, 2, 0, 1, 2]


def test_the_batch_grows_in_equal_stretches_of_the_ramp():
    sampler = Sampler(rows=100, seed=1, batch_size=6, ramp=(2, 2, 12))
    assert [len(batch) for batch in batches(sampler, 7)] == [2, 2, 2, 4, 4, 6, 6]


def test_the_nearer_limit_ends_the_run():
    sampler = Sampler(rows=10, seed=1, batch_size=4, max_epochs=2)
    assert [sampler.count_steps(limit) for limit in (3, 9, None)] == [3, 5, 5]
    assert (
        Sampler(rows=10, seed=1, batch_size=4, max_epochs=10**12).count_steps(None) == 25 * 10**11
    )


BLENDS = st.lists(st.tuples(st.integers(1, 9), st.floats(0.1, 5)), min_size=1, max_size=4)


@given(BLENDS, st.integers(0, 10**7))
def test_a_blend_keeps_its_shares_from_any_sample_on(blend, consumed):
    sizes, weights = zip(*blend, strict=True)
    rows = Sampler(rows=sum(sizes), seed=1, batch_size=200, blend=tuple(blend)).batch(consumed)
    counts = np.bincount(np.cumsum(sizes).searchsorted(rows, "right"), minlength=len(blend))
    assert np.abs(counts - 200 * np.array(weights) / sum(weights)).max() <= len(blend)


@given(BLENDS, st.integers(0, 100))
def test_in_a_blend_each_source_gives_all_its_rows_before_any_again(blend, consumed):
    sampler = partial(Sampler, rows=sum(size for size, _ in blend), seed=2, blend=tuple(blend))
    stream = sampler(batch_size=300).batch(0)
    assert sampler(batch_size=7).batch(consumed) == stream[consumed:][:7]
    size = blend[0][0]
    first_source = [row for row in stream if row < size]
    for start in range(0, len(first_source) - size + 1, size):
        assert sorted(first_source[start : start + size]) == list(range(size))


@given(families=st.lists(st.integers(0, 5), min_size=1), size=st.integers(2, 6), seed=st.integers())
def test_an_epoch_has_every_row_once_and_a_family_in_the_fewest_groups(families, size, seed):
    rows, labels = len(families), np.array(families)
    order = Sampler(rows=rows, seed=seed, batch_size=rows, group_size=size, families=labels).batch(
        0
    )
    assert sorted(order) == list(range(rows))
    runs = Counter(label for label, _ in groupby(labels[order]))
    assert all(runs[label] <= -(-count // size) for label, count in Counter(families).items())


def test_a_large_group_comes_no_sooner_than_a_single_row():
    labels = np.append(np.zeros(8, int), np.arange(1, 93))
    sampler = Sampler(rows=100, seed=1, batch_size=100, group_size=8, families=labels)
    places = [sampler.batch(100 * epoch).index(3) for epoch in range(400)]
    assert 45 < np.mean(places) < 55
