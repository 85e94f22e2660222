"""Decoding's attention on a CPU, in float32. It reads each key and value where the cache has it.

The scores are a sparse matrix product, and the weighted values an embedding bag.
"""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.architecture import AttentionSpec
from megatron_ptune.kernels.attention.kernel import Masking, add_sinks
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan, Segment
from megatron_ptune.kernels.attention.tiled import TiledAttention

with warnings.catch_warnings(action="ignore"):  # torch says once that sparse tensors are in beta
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


class PagedAttention:
    """Attention of decoding queries over the KV cache, with no copy of its keys.

    A *bag* is one head of one query, and has an entry for each of its keys.

    A *gap* is the range of keys that it leaves out: those beyond its window, or its shared ones.
    """

    def __init__(self, plan: DecodePlan, masking: Masking, spec: AttentionSpec) -> None:
        self._shared, self._softcap = None, masking.softcap
        if masking.window is not None:
            gap_starts = plan.global_keys
            gaps = np.maximum(plan.lengths - masking.window - gap_starts, 0)
        else:
            gap_starts, gaps = np.zeros_like(plan.lengths), plan.shared_lengths
            self._shared = _SharedPart(plan, masking) if plan.shared else None
        counts = plan.lengths - gaps
        owners = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        positions += np.where(positions < gap_starts[owners], 0, gaps[owners])
        slots = plan.table[plan.lines[owners], positions]

        key_heads = np.arange(spec.heads) // (spec.heads // spec.key_heads)
        self._keys = torch.from_numpy(key_heads[:, None] + 2 * spec.key_heads * slots).flatten()
        self._values = self._keys + spec.key_heads
        self._counts = torch.from_numpy(np.tile(counts, spec.heads))
        self._bounds = F.pad(self._counts.cumsum(0), (1, 0))
        self._bags = torch.repeat_interleave(self._counts)
        self._bias = torch.zeros(len(self._keys))
        if masking.bias is not None:
            offsets = positions + 1 - plan.lengths[owners]
            columns = torch.from_numpy(np.maximum(offsets + masking.max_distance, 0))
            self._bias = masking.bias.index_select(1, columns).flatten()

    def __call__(
        self, queries: Tensor, keys_values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        count, heads, head_size = queries.shape
        cache = keys_values.view(-1, head_size)
        scores = self._scores(queries.transpose(0, 1).reshape(-1, head_size), cache, scale)
        peaks = torch.segment_reduce(scores, "max", offsets=self._bounds)
        weights = scores.sub_(peaks.index_select(0, self._bags)).exp_()
        sums = torch.segment_reduce(weights, "sum", offsets=self._bounds)
        outputs = F.embedding_bag(
            self._values, cache, self._bounds[:-1], mode="sum", per_sample_weights=weights
        )
        outputs = outputs.div_(sums[:, None]).view(heads, count, head_size).transpose(0, 1)
        if self._shared is None and sinks is None:
            return outputs.flatten(1)
        log_sums = (peaks + sums.log()).view(heads, count).T
        if sinks is not None:
            add_sinks(outputs, log_sums, sinks)
        if self._shared is not None:
            self._shared.merge_into(outputs, log_sums, queries, keys_values, scale)
        return outputs.flatten(1)

    def _scores(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        shape = len(queries), len(cache)
        wanted = torch.sparse_csr_tensor(
            self._bounds, self._keys, self._bias, shape, check_invariants=False
        )
        if self._softcap is None:
            return torch.sparse.sampled_addmm(wanted, queries, cache.T, alpha=scale).values()
        scores = torch.sparse.sampled_addmm(wanted, queries, cache.T, beta=0, alpha=scale).values()
        return scores.div_(self._softcap).tanh_().mul_(self._softcap).add_(self._bias)


class _SharedPart:
    """A long prefix is one dense product for all the sequences that start with it."""

    def __init__(self, plan: DecodePlan, masking: Masking) -> None:
        segments, count = [], 0
        for queries, length in plan.shared:
            keys = plan.table[plan.lines[queries[0]], :length]
            segments.append(
                Segment(count + np.arange(len(queries)), plan.lengths[queries] - 1, keys)
            )
            count += len(queries)
        self._queries = torch.from_numpy(np.concatenate([x.queries for x in plan.shared]))
        self._kernel = TiledAttention(AttentionPlan(segments, self._queries.device), masking)

    def merge_into(
        self, outputs: Tensor, log_sums: Tensor, queries: Tensor, keys_values: Tensor, scale: float
    ) -> None:
        shared = self._kernel.forward(queries[self._queries], keys_values, scale)
        share = (shared.log_sums - log_sums[self._queries]).sigmoid_()[:, :, None]
        outputs[self._queries] = outputs[self._queries].lerp_(shared.outputs, share)
