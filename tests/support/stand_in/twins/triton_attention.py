"""The attention programs. They read the same work lists."""

import torch


def _blocks(items, queries, positions, keys, q, kv, bias, shape, by_keys=False):
    """For each item: its rows, its keys, their scores and the scores' slopes."""
    for start, end, first, last, global_keys, _, _, entry in items.view(-1, 8).tolist():
        if start == end:
            continue
        rows, key_heads = torch.arange(start, end), torch.arange(shape.key_heads)[:, None]
        where = queries[rows // shape.group][None], key_heads * shape.group + rows % shape.group
        span = (entry, min(last, entry + shape.block_keys)) if by_keys else (first, last)
        places = torch.arange(*span) - first
        indices = keys[places + first]
        k, v = kv[indices].float().permute(1, 2, 0, 3)
        offsets = places - positions[rows // shape.group][:, None]
        scores, slopes = shape.scale * q[where].float() @ k.mT, shape.scale
        if shape.softcap:
            tanh = (scores / shape.softcap).tanh()
            scores, slopes = shape.softcap * tanh, slopes * (1 - tanh**2)
        if bias is not None:
            scores += bias[
                where[1][:, :, None],
                offsets.clamp(-shape.max_distance, shape.max_distance) + shape.max_distance,
            ]
        hidden = (offsets > 0) & shape.causal
        if shape.window:
            hidden |= (offsets.abs() >= shape.window) & (places >= global_keys)
        yield where, rows, indices, k, v, scores.masked_fill(hidden, -1e30), slopes, entry


def _attend(items, queries, positions, keys, q, _q, kv, _kv, bias, sums, results, outputs, shape):
    blocks = _blocks(items, queries, positions, keys, q, kv, bias, shape)
    for (_, heads), rows, _, _, v, scores, _, resumes in blocks:
        where, log_sum = (results[rows // shape.group][None], heads), scores.logsumexp(2)
        total = log_sum.logaddexp(sums[where]) if resumes else log_sum
        result = (log_sum - total).exp()[..., None] * (scores.softmax(2).to(q.dtype).float() @ v)
        if resumes:
            result += (sums[where] - total).exp()[..., None] * outputs[where]
        outputs[where], sums[where] = result.to(outputs.dtype), total


def _merge(parts, part_sums, firsts, counts, outputs, log_sums, *_):
    for query, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
        sums = part_sums[first : first + count]
        outputs[query] = (sums.softmax(0)[..., None] * parts[first : first + count]).sum(0)
        log_sums[query] = sums.logsumexp(0)


def _query_gradient(
    items,
    queries,
    positions,
    keys,
    q,
    _q,
    kv,
    _kv,
    bias,
    log_sums,
    outputs,
    g,
    means,
    result,
    shape,
):
    for where, _, _, k, v, scores, slopes, resumes in _blocks(
        items, queries, positions, keys, q, kv, bias, shape
    ):
        means[where] = (g[where].float() * outputs[where]).sum(2)
        weights = (scores - log_sums[where][..., None]).exp()
        by_score = slopes * weights * (g[where].float() @ v.mT - means[where][..., None])
        result[where] = (by_score.to(q.dtype).float() @ k + (result[where] if resumes else 0)).to(
            q.dtype
        )


def _key_gradient(
    items, queries, positions, keys, q, _q, kv, _kv, bias, log_sums, g, means, result, shape
):
    for where, _, indices, _, v, scores, slopes, _ in _blocks(
        items, queries, positions, keys, q, kv, bias, shape, True
    ):
        weights = (scores - log_sums[where][..., None]).exp()
        by_score = slopes * weights * (g[where].float() @ v.mT - means[where][..., None])
        parts = [
            a.to(q.dtype).float().mT @ b[where].float() for a, b in ((by_score, q), (weights, g))
        ]
        result.index_add_(0, indices, torch.stack(parts).permute(2, 0, 1, 3))


KERNELS = {
    "attention_merge._merge": _merge,
    "attention_programs.attend": _attend,
    "attention_programs.query_gradient": _query_gradient,
    "attention_programs.key_gradient": _key_gradient,
}
