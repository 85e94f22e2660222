"""Drafts change how many steps an answer takes, and none of its tokens."""

from functools import cache

import pytest

from megatron_ptune import load
from megatron_ptune.inference.engine.model_runner import ModelRunner

TEXTS = ["One plum, one plum, one", "a cat", "My old hammer is old"]
LONG = {"tokens_to_generate": 30}


@pytest.fixture(scope="module")
def bare(tiny):
    return cache(lambda name, *overrides: load(None, list(overrides), backbone=tiny(name)))


@pytest.fixture
def counted(monkeypatch):
    """`counted(model, inputs)` gives the results, the steps, and the tokens that were decoded."""
    steps, execute = [], ModelRunner.execute

    def counting(runner, sequences, limits):
        steps.append(sum(runner.manager.allocations[x].decoding for x in sequences))
        return execute(runner, sequences, limits)

    def counted(model, inputs, **options):
        steps.clear()
        return model.generate(inputs, **LONG | options), len(steps), sum(steps)

    monkeypatch.setattr(ModelRunner, "execute", counting)
    return counted


@pytest.mark.parametrize(
    ("name", "options", "overrides"),
    [
        ("gpt2", {}, []),
        ("gpt2", {"temperature": 0.7, "top_p": 0.9, "seed": 3}, []),
        ("gpt2", {"repetition_penalty": 1.3, "min_tokens_to_generate": 12}, []),
        ("gpt2", {"regex": "[a-c ]{3,9}: one plum; [a-z ]+"}, []),
        ("gpt2", {}, ["model.kv_cache_tokens=70"]),
        ("flan-t5", {"min_tokens_to_generate": 30}, []),
        ("mistral", {}, []),
        ("phi3", {}, []),
    ],
)
def test_the_results_are_those_without_drafts(bare, counted, name, options, overrides):
    model = bare(name, *overrides)
    model.predictor.runner.shrink()
    expected, all_steps, _ = counted(model, TEXTS, max_draft_tokens=0, **options)
    for _ in range(2):  # the second time, the task's earlier answers are good drafts
        results, steps, _ = counted(model, TEXTS, **options)
        for result, wanted in zip(results, expected, strict=True):
            assert (result.tokens, result.text) == (wanted.tokens, wanted.text)
    assert steps < 0.8 * all_steps
    assert model.predictor.runner.manager.slots_held == 0


def test_an_end_string_within_a_draft_ends_the_answer_there(bare, counted):
    model = bare("gpt2")
    (whole,), _, _ = counted(model, TEXTS[:1], temperature=1.0, seed=1)
    options = {"temperature": 1.0, "seed": 1, "end_strings": [whole.text[20:24]]}
    (cut,), steps, _ = counted(model, TEXTS[:1], **options)
    (expected,), all_steps, _ = counted(model, TEXTS[:1], max_draft_tokens=0, **options)
    assert (cut.text, cut.tokens, cut.finish_reason) == (expected.text, expected.tokens, "stop")
    assert steps < all_steps


def test_what_a_grammar_forces_is_drafted_in_a_first_answer(bare, counted):
    model = bare("gpt2")
    model.predictor.runner.shrink()
    (result,), steps, _ = counted(model, ["a"], regex="QWXZJK0123456789")
    assert result.text == "QWXZJK0123456789"
    assert steps < len(result.tokens) / 2


def test_drafts_stop_where_they_are_wrong(bare, counted):
    model = bare("gpt2")
    model.predictor.runner.shrink()
    noise = {"temperature": 100.0, "min_tokens_to_generate": 30}
    for seed in range(6):
        _, steps, tokens = counted(model, TEXTS, seed=seed, **noise)
    assert tokens <= len(TEXTS) * steps


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_5", {}), ("gpt2", {"compute_logprob": True})]
)
def test_recurrent_states_and_log_probabilities_take_none(bare, counted, name, options):
    for _ in range(2):
        (result,), steps, _ = counted(bare(name), TEXTS[:1], **options)
    assert steps == len(result.tokens)
