import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.batching.buckets import MOST_BUCKETS, Bucket, Buckets

SIZES = st.integers(1, 50_000)


@given(st.lists(st.builds(Bucket, SIZES, SIZES, SIZES), max_size=60))
def test_any_sizes_settle_in_a_few_buckets(sizes):
    buckets = Buckets()
    assert all(buckets.choose(size).holds(size) for size in sizes)
    for size in sizes:
        buckets.choose(size)
    assert len({buckets.choose(size) for size in sizes}) <= MOST_BUCKETS


def test_a_runs_microbatches_need_few_buckets_and_little_padding():
    lengths = np.random.default_rng(0).lognormal(np.log(250), 0.5, (2000, 16)).astype(int)
    sizes, buckets = [Bucket(0, int(tokens), 100) for tokens in lengths.sum(axis=1)], Buckets()
    chosen = [buckets.choose(size) for size in sizes]
    assert len(set(chosen)) <= MOST_BUCKETS
    assert sum(x.tokens for x in chosen) < 1.06 * sum(x.tokens for x in sizes)
