from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.config.specs.task_spec import RowFormat, TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.data.rows import EXTERNAL, InputSequence
from megatron_ptune.model.batching.kv_cache import KVCache
from megatron_ptune.model.batching.packing import (
    PackedSequence,
    Packer,
    PromptOffsets,
    pack_sequences,
)

CPU = torch.device("cpu")


def task_spec(name, depth, virtual_tokens):
    return TaskSpec(
        name=name,
        objective="generation",
        template=Template(virtual_token_splits=(virtual_tokens,)),
        row_format=RowFormat(max_seq_length=32, add_bos=False),
        depth=depth,
        decoding=InferenceConfig(),
    )


OFFSETS = PromptOffsets(
    [
        task_spec("shallow", "input", 2),
        task_spec("deep", "layers", 3),
        task_spec("untuned", None, 4),
        task_spec("shallow-2", "input", 1),
        task_spec("deep-2", "layers", 2),
    ]
)
DEEP_ROWS = [f"deep row {row}" for row in range(5)]
# How each task's rows start, and what attention should find there.
STARTS = {
    "shallow": ([~0, ~1], [~0, ~1]),
    "shallow-2": ([7, ~0], [7, ~2]),
    "deep": ([~0, ~1, ~2], DEEP_ROWS[:3]),
    "deep-2": ([~0, ~1], DEEP_ROWS[3:]),
    "untuned": ([], []),
}


def ids(*values):
    return np.array(values, np.int32)


def sequence(task, text, source=None, attachments=()):
    """Its last state is wanted."""
    source = None if source is None else ids(*source)
    return InputSequence(task, source, ids(*text), np.array([len(text) - 1]), attachments)


def by_query(plan):
    """Each query's keys, shared and own, and the one among them at its own position."""
    keys, at_position = [[] for _ in range(plan.num_queries)], {}
    for segment in plan.shared + plan.own:
        for query, position in zip(segment.queries, segment.positions, strict=True):
            at_position[query] = len(keys[query]) + position
            keys[query] += segment.keys.tolist()
    return [(row, at_position[query]) for query, row in enumerate(keys)]


def keys_of(plan):
    """Each row's."""
    return [keys for keys, _ in groupby(keys for keys, _ in by_query(plan))]


@pytest.mark.parametrize("share_prefix", [False, True])
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(list(STARTS)), st.lists(st.integers(0, 1), min_size=1)),
        min_size=1,
    )
)
def test_each_output_sees_its_whole_row_and_nothing_else(share_prefix, rows):
    sequences = [sequence(task, STARTS[task][0] + tokens) for task, tokens in rows]
    batch = pack_sequences(sequences, OFFSETS, CPU, share_prefix=share_prefix)
    at_key = DEEP_ROWS + batch.decoder.ids.tolist()
    expected = [STARTS[task][1] + tokens for task, tokens in rows]
    seen = [keys for keys, _ in by_query(batch.output_queries.self_plan)]
    assert [[at_key[key] for key in keys] for keys in seen] == expected
    assert (batch.output_indices + len(DEEP_ROWS)).tolist() == [keys[-1] for keys in seen]
    assert batch.output_queries.positions.tolist() == [len(row) - 1 for row in expected]

    own_keys = [keys[position] for keys, position in by_query(batch.decoder.queries.self_plan)]
    assert own_keys == [*range(len(DEEP_ROWS), len(at_key))]


def test_a_prefix_is_shared_within_a_task_only():
    sequences = [
        sequence("shallow", [~0, ~1, 5, 6]),
        sequence("shallow-2", [~0, 5, 6]),
        sequence("shallow", [~0, ~1, 5, 8, 9]),
    ]
    shared = pack_sequences(sequences, OFFSETS, CPU, share_prefix=True)
    assert shared.decoder.ids.tolist() == [~0, ~1, 5, 6, 8, 9, ~2, 5, 6]
    assert shared.decoder.queries.positions.tolist() == [0, 1, 2, 3, 3, 4, 0, 1, 2]
    assert len(pack_sequences(sequences, OFFSETS, CPU, share_prefix=False).decoder.ids) == 12
    assert sequences[1].decoder_ids.tolist() == [~0, 5, 6]


def test_a_start_that_only_some_rows_have_is_computed_and_attended_once():
    passage = list(range(10, 110))
    rows = [[~0, *passage, 5], [~0, 7, 7], [~0, *passage, 6], [~0, *passage, 7], [~0, 7, 8]]
    batch = pack_sequences(
        [sequence("shallow-2", x) for x in rows], OFFSETS, CPU, share_prefix=True
    )
    # One token more is too little to share.
    assert batch.decoder.ids.tolist() == [~2, 7, 7, 7, 8, *passage, 5, 6, 7]
    shared = batch.decoder.queries.self_plan.shared
    assert [(len(x.queries), len(x.keys)) for x in shared] == [(2, 101), (105, 1)]


def test_attachments_follow_the_shallow_prompts_and_are_never_shared():
    first, second = (Attachment(name, name, 0, 1, name, 2) for name in "ab")
    text = [~0, ~1, EXTERNAL, EXTERNAL, 5]
    sequences = [sequence("shallow", text, attachments=(x,)) for x in (first, second)]
    batch = pack_sequences(sequences, OFFSETS, CPU, share_prefix=True)
    assert batch.decoder.ids.tolist() == [~0, ~1, ~5, ~6, 5, ~3, ~4, 5]
    assert batch.attachments == [("shallow", first), ("shallow", second)]


def test_an_encoder_sees_a_deep_prompt_and_cross_attention_does_not():
    sequences = [
        sequence("shallow-2", [0, 9], source=[~0, 5]),
        sequence("deep-2", [~0, ~1, 0], source=[~0, ~1, 6, 7, 8]),
    ]
    batch = pack_sequences(sequences, OFFSETS, CPU, share_prefix=False)
    assert batch.encoder.ids.tolist() == [~2, 5, 6, 7, 8]
    assert batch.encoder.queries.positions.tolist() == [0, 1, 2, 3, 4]
    assert keys_of(batch.encoder.queries.self_plan) == [[5, 6], [3, 4, 7, 8, 9]]
    assert keys_of(batch.decoder.queries.self_plan) == [[5, 6], [3, 4, 7]]
    for queries in (batch.decoder.queries, batch.output_queries):
        assert keys_of(queries.cross_plan) == [[0, 1], [2, 3, 4]]


def test_with_a_kv_cache_tokens_are_found_by_their_slots():
    cache = KVCache(100)
    deep_slots, encoder_slots, slots = cache.allocate(2), cache.allocate(3), cache.allocate(1)
    packer = Packer(CPU, OFFSETS, cache)
    text, _ = packer.begin("deep-2", ids(~0, ~1, 6, 7, 8), ids(~0, ~1, 0), (), encoder_slots)
    prefilled = packer.add_tokens(text[2:], PackedSequence.cached(deep_slots, encoder_slots), slots)
    packer.add_outputs(prefilled, np.array([2]))
    batch = packer.finish()
    assert batch.decoder.queries.positions.tolist() == [2]
    assert batch.decoder_cache.slots.tolist() == slots.tolist()
    assert batch.encoder_cache.slots.tolist() == encoder_slots.tolist()
    assert keys_of(batch.decoder.queries.self_plan) == [[*deep_slots, *slots]]
    assert keys_of(batch.decoder.queries.cross_plan) == [encoder_slots.tolist()]
