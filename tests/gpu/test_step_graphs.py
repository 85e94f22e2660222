"""The engine's steps through CUDA graphs, beside the CPU's."""

from collections import Counter

import pytest
from transformers import AutoTokenizer

from megatron_ptune import load, train
from megatron_ptune.inference.engine.engine import Engine
from megatron_ptune.kernels.attention.plan import SHORTEST_SHARED
from megatron_ptune.kernels.loss import VocabularyShard
from megatron_ptune.model.graphs import step_graphs
from megatron_ptune.model.stage import Stage
from tests.support.devices import ON_GPU, counted_graphs, counted_waits, needs_gpu
from tests.support.runs import KIND_TASK, make_config, records
from tests.support.suites import nightly

pytestmark = needs_gpu

GPU, CPU = (["trainer.precision=32", f"trainer.accelerator={x}"] for x in ("gpu", "cpu"))
OPTIONS = {"max_batch_size": 3, "tokens_to_generate": 4, "compute_logprob": True}
CHOICES = "model.task_templates.0.choices=[fruit, animal, tool]"
SAMPLING = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1}
NO_DRAFTS = {"max_draft_tokens": 0}  # a sampled one is verified a token at a time


def assert_same(found, expected):
    for ours, plain in zip(found, expected, strict=True):
        assert ours.tokens == plain.tokens
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)


@pytest.fixture
def calls(monkeypatch):
    """Counts the engine's steps, and the passes of the stage and the head that run in Python."""
    counts = Counter()
    for owner, name in ((Engine, "step"), (Stage, "forward"), (VocabularyShard, "whole_logits")):
        method = getattr(owner, name)

        def counted(*arguments, name=name, method=method):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)
    return counts


@pytest.mark.parametrize("overrides", [[], [CHOICES]], ids=["writing", "choosing"])
@pytest.mark.parametrize(
    "name", ["deep-mistral", "flan-t5", "lora-t5", *nightly("gpt2", "deep-flan-t5")]
)
def test_replays_write_what_the_cpu_does(tuned, caplog, name, overrides):
    """Steps have one task's prompt, the other's, or both."""
    rows = records(5, ["echo"]) + records(19, ["kind", "echo", "echo"]) + records(4, ["kind"])
    expected = load(tuned(name), CPU + overrides).generate(rows, **OPTIONS)
    model = load(tuned(name), GPU + overrides)
    with counted_graphs() as counts:
        assert_same(model.generate(rows, **OPTIONS), expected)
    assert counts["replays"] > 2 * counts["captures"]
    assert " is off" not in caplog.text


@pytest.mark.parametrize("name", ["deep-mistral", *nightly("flan-t5")])
def test_steps_with_a_prefill_and_the_head_replay_too(tuned, calls, name):
    """Answers of mixed lengths, so that nearly every step admits a row."""
    model, rows = load(tuned(name), GPU), records(160, ["kind", "echo"])
    options = {"tokens_to_generate": 10, "end_strings": ["a", "e"], "max_batch_size": 16}
    calls.clear()
    with counted_graphs() as counts:
        answers = model.generate(rows, temperature=3, **options)
    assert len({len(answer.tokens) for answer in answers}) > 2
    assert counts["captures"] <= 8 < calls["step"] / 3
    assert calls["forward"] == calls["whole_logits"] == 2 * counts["captures"]


def test_a_long_prefix_is_prefilled_in_chunks_and_attended_apart(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("gpt2"))
    start = tokenizer.decode(tokenizer.encode(records(1)[0]["text"] * 20)[:70])
    prompts = [start + word for word in (" plum", " fox", " a saw")]
    plain, model = (load(backbone=tiny("gpt2"), overrides=x) for x in (CPU, GPU))
    options = OPTIONS | {"max_batch_tokens": 30}
    assert_same(model.generate(prompts, **options), plain.generate(prompts, **options))
    assert model.predictor.runner.manager.reused_tokens > 2 * SHORTEST_SHARED


def test_graphs_follow_a_cache_that_grows(tuned):
    plain, model = (load(tuned("gpt2"), x) for x in (CPU, GPU))
    for count in (1, 40, 2):
        rows, options = records(count), OPTIONS | {"max_batch_size": 40}
        assert_same(model.generate(rows, **options), plain.generate(rows, **options))


def test_sequences_are_preempted_in_a_small_cache(tuned):
    rows, options = records(8), OPTIONS | {"tokens_to_generate": 20, "max_batch_size": 8}
    model = load(tuned("gpt2"), [*GPU, "model.kv_cache_tokens=90"])
    assert_same(model.generate(rows, **options), load(tuned("gpt2"), CPU).generate(rows, **options))


def test_validation_decodes_through_graphs(tiny, tmp_path, monkeypatch):
    replays, replay = [], step_graphs.ForwardGraph.__call__
    monkeypatch.setattr(
        step_graphs.ForwardGraph, "__call__", lambda *x: replays.append(1) or replay(*x)
    )
    task = KIND_TASK | {"validation_metric": "token_f1", "tokens_to_generate": 8}
    train(make_config(tmp_path, tiny("gpt2"), ON_GPU, [task]))
    assert len(replays) >= 7


@pytest.mark.parametrize("fault", ["capture", "replay"])
def test_a_failing_graph_falls_back(tuned, monkeypatch, caplog, fault):
    record = step_graphs.ForwardGraph

    def faulty(function, *rest):
        if fault == "capture":
            raise RuntimeError("out of memory")
        return record(lambda *inputs: [2 * x for x in function(*inputs)], *rest)

    monkeypatch.setattr(step_graphs, "ForwardGraph", faulty)
    found, expected = (load(tuned("gpt2"), x).generate(records(5), **OPTIONS) for x in (GPU, CPU))
    assert_same(found, expected)
    assert caplog.text.count("model.cuda_graphs is off") == 1


@pytest.mark.parametrize("name", ["deep-mistral", "flan-t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["drafts", "beams"])
def test_drafts_and_beams_give_the_cpus_tokens(tuned, name, options):
    rows, options = records(3), options | {"tokens_to_generate": 6, "min_tokens_to_generate": 6}
    expected = load(tuned(name), CPU).generate(rows, **options | NO_DRAFTS)
    model = load(tuned(name), GPU)
    for _ in range(2):  # the second drafts from the first
        assert model.generate(rows, **options) == expected


@pytest.mark.parametrize("name", ["mistral", *nightly("deep-flan-t5")])
@pytest.mark.parametrize(
    "options",
    [{}, SAMPLING | NO_DRAFTS, {"top_p": 0.9, "seed": 1, "compute_logprob": True}],
    ids=["greedy", "sampling", "nucleus"],
)
def test_a_step_waits_for_the_gpu_once(tuned, calls, name, options):
    model, rows = load(tuned(name), ["trainer.accelerator=gpu"]), records(12, ["kind", "echo"])
    options = options | {"tokens_to_generate": 6, "min_tokens_to_generate": 3, "max_batch_size": 4}
    for _ in range(3):  # later ones find their prefixes and drafts, and so have other sizes
        model.generate(rows, **options)
    calls.clear()
    with counted_waits() as waits:
        model.generate(rows, **options)
    assert len(waits) == calls["step"], Counter(waits)
