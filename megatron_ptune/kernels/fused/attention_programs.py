"""FlashAttention's algorithm, on the items of work lists. A program has one item and one key head.

Queries and keys are found through their lists, so a key that many rows share is never copied. Each
program has a loop for those, with a mask, and a faster one for its item's run.
"""

import triton
import triton.language as tl

from megatron_ptune.kernels.attention.kernel import HIDDEN_SCORE
from megatron_ptune.kernels.fused.attention_blocks import (
    LOG2_E,
    consecutive_keys,
    item_of_program,
    key_positions_outside,
    listed_keys,
    listed_queries,
    load,
    masked,
    places_of,
    scores_of,
    seen_keys,
    store,
    weights_of,
)

_HIDDEN_SCORE = tl.constexpr(HIDDEN_SCORE)


@triton.jit
def attend(
    items: tl.tensor,
    query_list: tl.tensor,
    position_list: tl.tensor,
    key_list: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys_values: tl.tensor,
    key_stride: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    result_list: tl.tensor,
    outputs: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Attends one item's query heads to its keys.

    `result_list` says where each entry of `query_list` leaves its results.
    """
    query_start, query_end, key_start, key_end, global_keys, run_start, run_size, has_shared = (
        item_of_program(items)
    )
    if query_start == query_end:
        return
    query_heads = query_start + tl.arange(0, shape.block_queries)
    tokens, heads, positions, live = listed_queries(
        query_list, position_list, query_heads, query_end, shape
    )
    q = load(queries, tokens * query_stride + heads * shape.head_size, live, shape)
    slots = tl.load(result_list + query_heads // shape.group, live, 0) * shape.heads + heads
    # The shared keys' result stands in for one key, whose score is their log-sum-exp.
    resumes = tl.where(live, has_shared, 0) != 0
    peak = tl.load(log_sums + slots, resumes, _HIDDEN_SCORE) * LOG2_E
    total = tl.full((shape.block_queries,), 1.0, tl.float32)
    result = load(outputs, slots * shape.head_size, resumes, shape).to(tl.float32)

    key_list += key_start
    gap, end = seen_keys(positions, live, key_end - key_start, global_keys, shape)
    for start in range(0, end - gap - run_size, shape.block_keys):
        key_positions = key_positions_outside(start, gap, global_keys, run_start, run_size, shape)
        _, k, v = listed_keys(key_list, keys_values, key_stride, key_positions, end, shape)
        offsets = key_positions[None, :] - positions[:, None]
        scores, _slopes = scores_of(q, k, bias, heads[:, None], offsets, shape)
        scores = masked(scores, key_positions[None, :], positions[:, None], end, global_keys, shape)
        peak, total, result = _add_values(scores, v, peak, total, result, shape)
    if shape.has_runs:
        first_key = tl.load(key_list + run_start, run_size > 0, 0)
        for start in range(0, run_size, shape.block_keys):
            k, v = consecutive_keys(keys_values, key_stride, first_key + start, shape)
            offsets = (
                tl.arange(0, shape.block_keys)[None, :] + (run_start + start - positions)[:, None]
            )
            scores, _slopes = scores_of(q, k, bias, heads[:, None], offsets, shape)
            peak, total, result = _add_values(scores, v, peak, total, result, shape)
    store(outputs, slots * shape.head_size, result * (1 / total)[:, None], live, shape)
    tl.store(log_sums + slots, (peak + tl.log2(total)) / LOG2_E, live)


@triton.jit
def _add_values(
    scores: tl.tensor,
    v: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One turn of the online softmax. `peak` is the highest score so far, to base two."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (LOG2_E * shape.scale))
    weights, decay = weights_of(scores, new_peak[:, None], shape), tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), result


@triton.jit
def query_gradient(
    items: tl.tensor,
    query_list: tl.tensor,
    position_list: tl.tensor,
    key_list: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys_values: tl.tensor,
    key_stride: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    outputs: tl.tensor,
    output_gradient: tl.tensor,
    means: tl.tensor,
    gradient: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Computes the queries' gradient for one item.

    It also leaves `means`: each query head's weighted mean of the gradients of its weights.
    """
    query_start, query_end, key_start, key_end, global_keys, run_start, run_size, has_shared = (
        item_of_program(items)
    )
    if query_start == query_end:
        return
    query_heads = query_start + tl.arange(0, shape.block_queries)
    tokens, heads, positions, live = listed_queries(
        query_list, position_list, query_heads, query_end, shape
    )
    q = load(queries, tokens * query_stride + heads * shape.head_size, live, shape)
    slots = tokens * shape.heads + heads
    starts = slots * shape.head_size
    g = load(output_gradient, starts, live, shape)
    mean = tl.sum(g.to(tl.float32) * load(outputs, starts, live, shape).to(tl.float32), 1)
    tl.store(means + slots, mean, live)
    log_sum = tl.load(log_sums + slots, live, float("inf")) * LOG2_E
    result = tl.full((shape.block_queries, shape.block_features), 0.0, tl.float32)

    key_list += key_start
    gap, end = seen_keys(positions, live, key_end - key_start, global_keys, shape)
    for start in range(0, end - gap - run_size, shape.block_keys):
        key_positions = key_positions_outside(start, gap, global_keys, run_start, run_size, shape)
        _, k, v = listed_keys(key_list, keys_values, key_stride, key_positions, end, shape)
        offsets = key_positions[None, :] - positions[:, None]
        scores, slopes = scores_of(q, k, bias, heads[:, None], offsets, shape)
        scores = masked(scores, key_positions[None, :], positions[:, None], end, global_keys, shape)
        result = _add_keys(
            slopes * weights_of(scores, log_sum[:, None], shape), k, v, g, mean, result
        )
    first_key = tl.load(key_list + run_start, run_size > 0, 0)
    for start in range(0, run_size, shape.block_keys):
        k, v = consecutive_keys(keys_values, key_stride, first_key + start, shape)
        offsets = tl.arange(0, shape.block_keys)[None, :] + (run_start + start - positions)[:, None]
        scores, slopes = scores_of(q, k, bias, heads[:, None], offsets, shape)
        result = _add_keys(
            slopes * weights_of(scores, log_sum[:, None], shape), k, v, g, mean, result
        )

    from_shared = load(gradient, starts, tl.where(live, has_shared, 0) != 0, shape)
    store(gradient, starts, result * shape.scale + from_shared.to(tl.float32), live, shape)


@triton.jit
def _add_keys(
    weights: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, mean: tl.tensor, result: tl.tensor
) -> tl.tensor:
    """Adds one block of keys to the queries' gradient. The `weights` include their slopes."""
    score_gradient = weights * (tl.dot(g, tl.trans(v), input_precision="ieee") - mean[:, None])
    return tl.dot(score_gradient.to(k.dtype), k, result, input_precision="ieee")


@triton.jit
def key_gradient(
    items: tl.tensor,
    query_list: tl.tensor,
    position_list: tl.tensor,
    key_list: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys_values: tl.tensor,
    key_stride: tl.tensor,
    bias: tl.tensor,
    log_sums: tl.tensor,
    output_gradient: tl.tensor,
    means: tl.tensor,
    gradient: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Computes the gradient of one block of keys and values.

    Here keys run down and query heads across, so that no matrix in registers is transposed.
    """
    query_start, query_end, key_start, key_end, global_keys, run_start, run_size, block_start = (
        item_of_program(items)
    )
    if query_start == query_end:
        return
    key_positions = block_start - key_start + tl.arange(0, shape.block_keys)
    key_count = key_end - key_start
    indices, k, v = listed_keys(
        key_list + key_start, keys_values, key_stride, key_positions, key_count, shape
    )
    # Before Triton 3.9, tl.zeros does not take these sizes.
    for_keys = tl.full((shape.block_keys, shape.block_features), 0.0, tl.float32)
    for_values = tl.full((shape.block_keys, shape.block_features), 0.0, tl.float32)

    for start in range(query_start, query_end - run_size, shape.block_queries):
        query_heads = start + tl.arange(0, shape.block_queries)
        query_heads += tl.where(query_heads < run_start, 0, run_size)
        tokens, heads, positions, live = listed_queries(
            query_list, position_list, query_heads, query_end, shape
        )
        q = load(queries, tokens * query_stride + heads * shape.head_size, live, shape)
        slots = tokens * shape.heads + heads
        g = load(output_gradient, slots * shape.head_size, live, shape)
        offsets = key_positions[:, None] - positions[None, :]
        scores, slopes = scores_of(k, q, bias, heads[None, :], offsets, shape)
        scores = masked(
            scores, key_positions[:, None], positions[None, :], key_count, global_keys, shape
        )
        log_sum, mean = (
            tl.load(log_sums + slots, live, float("inf")),
            tl.load(means + slots, live, 0.0),
        )
        for_keys, for_values = _add_queries(
            scores, slopes, log_sum, mean, q, v, g, for_keys, for_values, shape
        )

    # Each turn has the same shape in memory: a few heads of each of some consecutive tokens.
    turns_per_token: tl.constexpr = shape.group // shape.run_heads
    within = tl.arange(0, shape.block_queries)
    near_tokens, near_heads = within // shape.run_heads, within % shape.run_heads
    near_slots = near_tokens * shape.heads + near_heads
    first_entry = run_start // shape.group
    first_token = tl.load(query_list + first_entry, run_size > 0, 0)
    for turn in range(run_size // shape.block_queries):
        passed = turn // turns_per_token * (shape.block_queries // shape.run_heads)
        head = tl.program_id(1) * shape.group + turn % turns_per_token * shape.run_heads
        token = first_token + passed
        first_query = queries + (token * query_stride + head * shape.head_size)
        q = load(
            first_query, near_tokens * query_stride + near_heads * shape.head_size, None, shape
        )
        slot = token * shape.heads + head
        g = load(
            output_gradient + slot * shape.head_size, near_slots * shape.head_size, None, shape
        )
        positions = tl.load(position_list + first_entry + passed + near_tokens).to(tl.int32)
        offsets = key_positions[:, None] - positions[None, :]
        scores, slopes = scores_of(k, q, bias, (head + near_heads)[None, :], offsets, shape)
        log_sum, mean = tl.load(log_sums + slot + near_slots), tl.load(means + slot + near_slots)
        for_keys, for_values = _add_queries(
            scores, slopes, log_sum, mean, q, v, g, for_keys, for_values, shape
        )

    starts = (indices * 2 * shape.key_heads + tl.program_id(1)) * shape.head_size
    places, mask = places_of(starts, key_positions < key_count, shape)
    tl.atomic_add(gradient + places, for_keys * shape.scale, mask, sem="relaxed")
    places += shape.key_heads * shape.head_size
    tl.atomic_add(gradient + places, for_values, mask, sem="relaxed")


@triton.jit
def _add_queries(
    scores: tl.tensor,
    slopes: tl.tensor,
    log_sum: tl.tensor,
    mean: tl.tensor,
    q: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    for_keys: tl.tensor,
    for_values: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds one block of query heads to the gradients of the keys and of the values."""
    weights = weights_of(scores, LOG2_E * log_sum[None, :], shape)
    for_values = tl.dot(weights.to(g.dtype), g, for_values, input_precision="ieee")
    weight_gradient = tl.dot(v, tl.trans(g), input_precision="ieee")
    score_gradient = slopes * weights * (weight_gradient - mean[None, :])
    return tl.dot(score_gradient.to(q.dtype), q, for_keys, input_precision="ieee"), for_values
