"""The attention backend on microbatches made by hand, beside dense attention on each row alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from megatron_ptune.config.specs.architecture import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RelativePositions,
    RotarySpec,
)
from megatron_ptune.config.specs.prompt import layer_name
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.attention.plan import AttentionPlan, Segment
from megatron_ptune.kernels.attention.tiled import TiledAttention
from megatron_ptune.model.batching.kv_cache import KVCache, SlotMapping
from megatron_ptune.model.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.model.layers.attention import AttentionBackend
from megatron_ptune.model.layers.positions import RelativeBias

CPU = torch.device("cpu")
HEADS, HEAD_SIZE, HIDDEN_SIZE = 4, 8, 12
CAUSAL = AttentionSpec(heads=HEADS, key_heads=HEADS, head_size=HEAD_SIZE, scale=0.3, causal=True)
BIDIRECTIONAL = replace(CAUSAL, causal=False)
RELATIVE = RelativePositions(buckets=8, max_distance=12)
SPECS = {
    "causal": CAUSAL,
    "window": replace(CAUSAL, window=3),
    "grouped": replace(CAUSAL, key_heads=2),
    "bias": replace(CAUSAL, relative_bias_factor=2),
    "all": replace(CAUSAL, window=5, key_heads=1, relative_bias_factor=3),
}
BIDIRECTIONAL_SPECS = {
    "bidirectional": BIDIRECTIONAL,
    "bidirectional-bias": replace(BIDIRECTIONAL, relative_bias_factor=1),
}


def each_of(specs):
    return pytest.mark.parametrize("spec", specs.values(), ids=specs)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def indices(*ranges):
    return np.array([index for part in ranges for index in part], np.int64)


def random(*shape):
    return torch.randn(shape, requires_grad=True)


def random_queries(count):
    return random(count, HEADS, HEAD_SIZE)


def random_keys_values(count, spec):
    return random(count, 2, spec.key_heads, HEAD_SIZE)


@dataclass
class Row:
    keys: np.ndarray
    """Those of the whole row, in order."""
    positions: np.ndarray
    """Of the tokens that have a query."""
    source: np.ndarray | None = None


def last(count, keys, source=None):
    """A row whose last `count` tokens have queries."""
    return Row(keys, np.arange(len(keys) - count, len(keys)), source)


def queries_of(rows):
    segments, cross_segments, count = [], [], 0
    for row in rows:
        queries = np.arange(count, count + len(row.positions))
        count += len(queries)
        segments.append(Segment(queries, row.positions, row.keys))
        if row.source is not None:
            cross_segments.append(Segment(queries, row.positions, row.source))
    positions = torch.tensor(np.concatenate([row.positions for row in rows]))
    cross_plan = AttentionPlan(cross_segments, CPU) if cross_segments else None
    return Queries(positions, 0 * positions, AttentionPlan(segments, CPU), cross_plan)


def batch_of(rows, outputs=None, **caches):
    """The backend reads only the number of token ids and of output indices."""
    queries, output_queries = queries_of(rows), queries_of(outputs or rows)
    text = TokenRun(torch.zeros_like(queries.positions), queries)
    output_indices = torch.zeros_like(output_queries.positions)
    return Microbatch(None, text, output_indices, output_queries, **caches)


def layer_of(mixer, cross_attention=None):
    mlp, norm = MlpSpec(size=1, activation="relu"), NormSpec("rms", 1e-6)
    return LayerSpec(mixer=mixer, cross_attention=cross_attention, mlp=mlp, norm=norm)


def architecture_of(layers, kind="decoder"):
    return Architecture(
        family="test",
        kind=kind,
        vocab_size=1,
        hidden_size=HIDDEN_SIZE,
        layers=tuple(layers),
        final_norm=None,
        max_positions=512,
        positions=RELATIVE,
        tied_head=False,
    )


class SelfAttentionCase:
    """Two layers of one spec: layer 0 has a query for each new token, and layer 1 for outputs."""

    def __init__(self, spec):
        self.spec = spec
        self.bias = RelativeBias(
            RELATIVE, Share.even(HEADS, 0, 1), causal=spec.causal
        ).requires_grad_(False)
        self.bias.weight.normal_()
        architecture = architecture_of([layer_of(spec)] * 2)
        self.backend = AttentionBackend(
            architecture, range(2), CPU, torch.float32, relative_bias=self.bias
        )

    def expected(self, rows, queries, keys_values):
        return dense_attention(self.spec, rows, queries, keys_values, self.bias.weight)


def dense_attention(spec, rows, queries, keys_values, bias_table=None):
    outputs = []
    by_row = queries.double().split([len(row.positions) for row in rows])
    for row, row_queries in zip(rows, by_row, strict=True):
        grouped = keys_values.double()[row.keys]
        keys, values = grouped.repeat_interleave(spec.heads // spec.key_heads, dim=2).unbind(1)
        scores = spec.scale * torch.einsum("qhd,khd->hqk", row_queries, keys)
        offsets = torch.arange(len(keys)) - torch.tensor(row.positions)[:, None]
        if spec.relative_bias_factor is not None:
            buckets = T5Attention._relative_position_bucket(
                offsets, not spec.causal, RELATIVE.buckets, RELATIVE.max_distance
            )
            scores = scores + spec.relative_bias_factor * bias_table[:, buckets]
        if spec.causal:
            scores = scores.masked_fill(offsets > 0, -torch.inf)
        if spec.window is not None:
            scores = scores.masked_fill(-offsets >= spec.window, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values))
    return torch.cat(outputs).flatten(1).float()


def assert_same_values_and_gradients(ours, expected, inputs):
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)
    gradient = torch.randn_like(ours)
    our_gradients = torch.autograd.grad(ours, inputs, gradient, retain_graph=True)
    expected_gradients = torch.autograd.grad(expected, inputs, gradient)
    torch.testing.assert_close(our_gradients, expected_gradients, rtol=1e-5, atol=1e-5)


@each_of(SPECS | BIDIRECTIONAL_SPECS)
def test_packed_rows_of_unlike_lengths(spec):
    case = SelfAttentionCase(spec)
    rows = [last(len(keys), keys) for keys in np.split(np.arange(110), [5, 105, 106])]
    batch = batch_of(rows)
    inputs = random_queries(110), random_keys_values(110, spec)
    ours = case.backend.prepare(batch, {}).forward(0, *inputs)
    assert_same_values_and_gradients(ours, case.expected(rows, *inputs), inputs)


@each_of(SPECS)
def test_rows_that_share_a_prefix(spec):
    case, prefix = SelfAttentionCase(spec), range(4)
    rows = [
        last(4, indices(prefix)),
        last(6, indices(prefix, range(4, 10))),
        last(1, indices(prefix, [10])),
    ]
    inputs = random_queries(11), random_keys_values(11, spec)
    ours = case.backend.prepare(batch_of(rows), {}).forward(0, *inputs)
    assert_same_values_and_gradients(ours, case.expected(rows, *inputs), inputs)


@each_of(SPECS | BIDIRECTIONAL_SPECS)
def test_each_row_sees_its_tasks_deep_prompt(spec):
    case, first_task, second_task = SelfAttentionCase(spec), range(3), range(3, 5)
    rows = [
        last(4, indices(first_task, range(5, 9))),
        last(2, indices(second_task, range(9, 11))),
        last(3, indices(first_task, range(11, 14))),
    ]
    queries, keys_values = random_queries(9), random_keys_values(9, spec)
    prompts = {layer_name(layer): random_keys_values(5, spec) for layer in range(2)}
    captured = {}
    attention = case.backend.prepare(batch_of(rows), prompts, captured=captured)
    for layer, prompt in enumerate(prompts.values()):
        ours = attention.forward(layer, queries, keys_values)
        expected = case.expected(rows, queries, torch.cat([prompt, keys_values]))
        assert_same_values_and_gradients(ours, expected, (queries, keys_values, prompt))
        assert captured[layer_name(layer)] is keys_values


@each_of(SPECS | BIDIRECTIONAL_SPECS)
def test_the_last_layer_has_queries_only_at_the_outputs(spec):
    case = SelfAttentionCase(spec)
    rows = [last(9, indices(range(9))), last(4, indices(range(9, 13)))]
    outputs = [Row(rows[0].keys, indices([1, 4, 5, 7])), Row(rows[1].keys, indices([2]))]
    batch = batch_of(rows, outputs)
    attention = case.backend.prepare(batch, {})
    assert attention.query_indices(0) is None
    assert attention.query_indices(1) is batch.output_indices
    inputs = random_queries(5), random_keys_values(13, spec)
    ours = attention.forward(1, *inputs)
    assert_same_values_and_gradients(ours, case.expected(outputs, *inputs), inputs)


@each_of(SPECS)
@torch.no_grad()
def test_prefill_and_decoding_through_the_kv_cache(spec):
    """The cache holds the deep prompt, so the one that is passed must not be read."""
    case, cache = SelfAttentionCase(spec), KVCache(10_000)
    every_slot = random_keys_values(32, spec)
    prompt_slots = cache.allocate(2)
    cache.write(0, torch.tensor(prompt_slots), every_slot[prompt_slots])
    unread = {layer_name(0): random_keys_values(7, spec)}
    held = [prompt_slots, prompt_slots]
    for counts in ((6, 2), (1, 1), (1, 3)):
        new = [cache.allocate(count) for count in counts]
        held = [np.append(old, slots) for old, slots in zip(held, new, strict=True)]
        rows = [last(count, keys) for count, keys in zip(counts, held, strict=True)]
        slots, queries = torch.tensor(np.concatenate(new)), random_queries(sum(counts))
        batch = batch_of(rows, decoder_cache=SlotMapping(cache, slots))
        ours = case.backend.prepare(batch, unread).forward(0, queries, every_slot[slots])
        expected = case.expected(rows, queries, every_slot)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


def test_like_layers_share_their_masks_and_unlike_ones_do_not(monkeypatch):
    built = []

    def counted(plan, masking):
        built.append(masking.window)
        return TiledAttention(plan, masking)

    monkeypatch.setattr("megatron_ptune.model.layers.attention.TiledAttention", counted)
    specs = [CAUSAL, SPECS["window"], replace(CAUSAL, scale=1.0), SPECS["window"]]
    architecture = architecture_of(map(layer_of, [*specs, CAUSAL]))
    rows = [last(7, indices(range(7)))]
    backend = AttentionBackend(architecture, range(4), CPU, torch.float32)
    attention = backend.prepare(batch_of(rows), {})
    inputs = random_queries(7), random_keys_values(7, CAUSAL)
    for layer, spec in enumerate(specs):
        expected = dense_attention(spec, rows, *inputs)
        assert_same_values_and_gradients(attention.forward(layer, *inputs), expected, inputs)
    assert built == [None, 3]


def test_each_layer_rotates_by_its_own_frequencies():
    def rotated(heads, positions, theta):
        angles = positions[:, None, None] * theta ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        pairs = torch.complex(*heads.chunk(2, dim=2)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], dim=2)

    specs = [CAUSAL, *(replace(CAUSAL, rotary=RotarySpec(theta)) for theta in (10.0, 500.0))]
    backend = AttentionBackend(architecture_of(map(layer_of, specs)), range(3), CPU, torch.float32)
    row, positions = last(6, indices(range(6))), torch.arange(6)
    attention, heads = backend.prepare(batch_of([row]), {}), random_queries(6)
    assert attention.rotation(0) is None
    torch.testing.assert_close(attention.rotation(1)(heads), rotated(heads, positions, 10))
    torch.testing.assert_close(attention.rotation(2)(heads), rotated(heads, positions, 500))


class CrossAttentionCase:
    """Two rows in layer 1, the decoder's first, with `count` queries and with one."""

    def __init__(self, spec, count, source_keys=None):
        self.spec = spec
        first, second = np.split(np.arange(11) if source_keys is None else source_keys, [7])
        self.rows = [last(count, indices(range(count)), first), last(1, indices([count]), second)]
        self.queries = random_queries(count + 1)
        self.source = random(11, HIDDEN_SIZE)
        self.weights = 0.3 * torch.randn(2, spec.key_heads, HEAD_SIZE, HIDDEN_SIZE)
        layers = [layer_of(BIDIRECTIONAL), layer_of(CAUSAL, spec), layer_of(CAUSAL, spec)]
        architecture = architecture_of(layers, "encoder_decoder")
        self.backend = AttentionBackend(architecture, range(1, 3), CPU, torch.float32)

    @cached_property
    def keys_values(self):
        return torch.einsum("tx,phdx->tphd", self.source, self.weights)

    def expected(self):
        sources = np.split(np.arange(11), [7])
        rows = [Row(keys, row.positions) for keys, row in zip(sources, self.rows, strict=True)]
        return dense_attention(self.spec, rows, self.queries, self.keys_values)


@pytest.mark.parametrize(
    "spec", [BIDIRECTIONAL, replace(BIDIRECTIONAL, key_heads=2)], ids=["plain", "grouped"]
)
def test_cross_attention_equals_dense_attention(spec):
    case = CrossAttentionCase(spec, 5)
    attention = case.backend.prepare(batch_of(case.rows), {}, case.source)
    ours = attention.forward_cross(1, case.queries, case.keys_values)
    assert_same_values_and_gradients(ours, case.expected(), (case.queries, case.source))


@torch.no_grad()
def test_cross_attention_finds_an_earlier_steps_source_in_the_cache():
    cache = KVCache(10_000)
    slots = cache.allocate(11)
    case = CrossAttentionCase(BIDIRECTIONAL, 1, slots)
    steps = [(slots, case.source, case.keys_values), (slots[:0], None, None)]
    for new_slots, source, keys_values in steps:
        batch = batch_of(case.rows, encoder_cache=SlotMapping(cache, torch.tensor(new_slots)))
        attention = case.backend.prepare(batch, {}, source)
        ours = attention.forward_cross(1, case.queries, keys_values)
        torch.testing.assert_close(ours, case.expected(), rtol=1e-5, atol=1e-5)


def test_an_encoder_attends_over_the_source_and_leaves_the_decoders_cache_alone():
    layers = [layer_of(BIDIRECTIONAL), layer_of(CAUSAL, BIDIRECTIONAL)]
    architecture = architecture_of(layers, "encoder_decoder")
    rows = [last(5, indices(range(7))), last(3, indices(range(2), range(7, 10)))]
    decoder_cache = SlotMapping(KVCache(10_000), torch.tensor([0]))
    batch = batch_of([last(1, indices([0]))], decoder_cache=decoder_cache)
    batch = replace(batch, encoder=batch_of(rows).decoder)
    queries, keys_values = random_queries(8), random_keys_values(8, BIDIRECTIONAL)
    prompt = random_keys_values(2, BIDIRECTIONAL)
    backend = AttentionBackend(architecture, range(1), CPU, torch.float32)
    ours = backend.prepare(batch, {layer_name(0): prompt}).forward(0, queries, keys_values)
    expected = dense_attention(BIDIRECTIONAL, rows, queries, torch.cat([prompt, keys_values]))
    assert_same_values_and_gradients(ours, expected, (queries, keys_values, prompt))
