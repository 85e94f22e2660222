"""Random microbatches for an attention kernel, and dense attention on each row alone."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern
from megatron_ptune.kernels.attention.kernel import Masking
from megatron_ptune.kernels.attention.plan import SHORTEST_SHARED, Segment
from megatron_ptune.model.batching.kv_cache import SlotTable


@dataclass
class Case:
    segments: list[Segment]
    masking: Masking
    queries: torch.Tensor
    keys_values: torch.Tensor
    scale: float = 0.3
    sinks: torch.Tensor | None = None

    def dense(self, queries, keys_values):
        outputs, masking = [], self.masking
        group = queries.shape[1] // keys_values.shape[2]
        for row in self.segments:
            keys, values = keys_values.double()[row.keys].repeat_interleave(group, dim=2).unbind(1)
            scores = self.scale * torch.einsum("qhd,khd->hqk", queries.double()[row.queries], keys)
            if masking.softcap is not None:
                scores = masking.softcap * torch.tanh(scores / masking.softcap)
            offsets = torch.arange(len(keys)) - torch.tensor(row.positions)[:, None]
            if masking.bias is not None:
                columns = (
                    offsets.clamp(-masking.max_distance, masking.max_distance)
                    + masking.max_distance
                )
                scores = scores + masking.bias[:, columns]
            if masking.causal:
                scores = scores.masked_fill(offsets > 0, -torch.inf)
            if masking.window is not None:
                is_far = offsets.abs() >= masking.window
                is_far[:, : row.global_keys] = False
                scores = scores.masked_fill(is_far, -torch.inf)
            if self.sinks is not None:
                sinks = self.sinks[:, None, None].expand(-1, scores.shape[1], 1)
                scores = torch.cat([scores, sinks], dim=2)
            weights = scores.softmax(dim=2)[:, :, : len(keys)]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(outputs).flatten(1)

    def sinks_on(self, device):
        return None if self.sinks is None else self.sinks.to(device)

    def pattern(self, dtype):
        masking, (heads, size) = self.masking, self.queries.shape[1:]
        scores = (
            masking.causal,
            masking.window,
            masking.softcap,
            None if masking.bias is None else 1,
        )
        return AttentionPattern(heads, self.keys_values.shape[2], size, dtype, *scores)

    def gpu_kernel(self, kind, plan, dtype, padding=None):
        """None if it does not take the plan. With `padding`, it is as a CUDA graph has it."""
        pattern, bias = self.pattern(dtype), self.masking.bias
        bias = None if bias is None else bias.to(plan.device)
        kernel = kind.of(plan, pattern, bias, padding=padding)
        if kernel is None or padding is None:
            return kernel

        def padded(queries, *others):
            outputs = kernel(F.pad(queries, (0, 0, 0, 0, 0, padding), value=1), *others)
            assert outputs.isfinite().all()
            return outputs[: len(queries)]

        return padded

    def assert_matches(self, kernel, device="cpu", dtype=torch.float32, tolerance=2e-5):
        """In outputs and in both gradients."""
        inputs = [x.to(dtype) for x in (self.queries, self.keys_values)]
        exact = [x.double().requires_grad_() for x in inputs]
        inputs = [x.detach().to(device).requires_grad_() for x in inputs]
        ours, expected = kernel(*inputs, self.scale, self.sinks_on(device)), self.dense(*exact)
        gradient = expected.detach().mul(7).sin().to(dtype)
        found = [ours, *torch.autograd.grad(ours, inputs, gradient.to(device))]
        wanted = [expected, *torch.autograd.grad(expected, exact, gradient.double())]
        found = [x.cpu().double() for x in found]
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


@st.composite
def cases(draw, longest=40, shapes=((2, 2, 8), (4, 2, 16), (3, 1, 20))):
    """Tasks with and without a prefix, whose rows have all their queries or a few, in any slots."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    in_order = draw(st.booleans())  # which gives the Triton kernel runs of keys
    slots = iter(range(14 * longest) if in_order else generator.permutation(14 * longest))
    every_query = draw(st.booleans())
    rows = []

    def take(count):
        return np.array([next(slots) for _ in range(count)], np.int64)

    for _ in range(draw(st.integers(1, 2))):
        prefix = take(draw(st.sampled_from([0, 1, longest // 3, longest])))
        global_keys = draw(st.sampled_from([0, len(prefix) // 2, len(prefix)]))
        if len(prefix) > global_keys and draw(st.booleans()):  # otherwise it is a deep prompt
            rows.append((np.arange(global_keys, len(prefix)), prefix, global_keys))
        lengths = draw(st.lists(st.integers(1, longest), min_size=1, max_size=4))
        if len(prefix) < longest and draw(st.booleans()):  # a passage, and one row without it
            keys = np.append(prefix, take(longest))
            rows.append((np.arange(len(prefix), len(keys)), keys, global_keys))
            rows.append((np.array([len(prefix)]), np.append(prefix, take(1)), global_keys))
            prefix, lengths = keys, [*lengths, 1, 2]
        for length in lengths:
            keys = np.append(prefix, take(length))
            some = generator.integers(global_keys, len(keys), size=generator.integers(1, 6))
            positions = np.arange(len(prefix), len(keys)) if every_query else some
            rows.append((positions, keys, global_keys))
    ends = np.cumsum([len(positions) for positions, *_ in rows])
    segments = [
        Segment(np.arange(end - len(positions), end), positions, *keys)
        for end, (positions, *keys) in zip(ends, rows, strict=True)
    ]

    def random(*shape):
        return torch.from_numpy(generator.standard_normal(shape, np.float32))

    heads, key_heads, size = draw(st.sampled_from(shapes))
    causal = draw(st.booleans())
    window = draw(st.none() | st.integers(1, longest // 4) | st.integers(1, 2 * longest))
    bias = random(heads, 2 * 9 + 1) if draw(st.booleans()) else None
    masking = Masking(causal, window, bias, draw(st.sampled_from([None, None, 1.5])))
    queries, keys_values = random(ends[-1], heads, size), random(14 * longest, 2, key_heads, size)
    sinks = 2 * random(heads) if generator.random() < 0.3 else None
    return Case(segments, masking, queries, keys_values, sinks=sinks)


@st.composite
def decode_cases(draw, longest=SHORTEST_SHARED + 6):
    """Each row has one query, and some rows have a long prefix in common."""
    case = draw(cases(longest))
    case.segments = [
        Segment(np.array([query]), np.array([len(row.keys) - 1]), row.keys, row.global_keys)
        for query, row in enumerate(case.segments)
    ]
    case.queries = case.queries[:1] + case.keys_values[: len(case.segments), 0, :1]
    return case


def decode_plan(case, device):
    table = SlotTable(device)
    rows = np.array([table.add_line(row.keys) for row in case.segments])
    lengths = np.array([len(row.keys) for row in case.segments])
    return table.plan(rows, lengths, np.array([row.global_keys for row in case.segments]))
