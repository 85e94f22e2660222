"""Beam search, against transformers' `generate`."""

import json
import shutil
from functools import cache

import pytest
import transformers

from megatron_ptune import UserError, load
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.data.records import Record
from tests.support.models import load_reference

TEXTS, LENGTH = ["One plum", "My old hammer is old", "a cat"], 10
_THEIR_NAMES = {"min_tokens_to_generate": "min_new_tokens", "end_strings": "stop_strings"}


@pytest.fixture(scope="module")
def ending(tiny, tmp_path_factory):
    """`ending(name)` is a tiny model's folder, with end tokens that its beams soon reach."""

    def ending(name):
        folder = shutil.copytree(tiny(name), tmp_path_factory.mktemp(name) / "backbone")
        results = load(backbone=folder).generate(TEXTS, num_beams=3, tokens_to_generate=LENGTH)
        path = folder / "generation_config.json"
        settings = json.loads(path.read_text())
        ends = {settings["eos_token_id"], *(x.tokens[len(x.tokens) // 2] for x in results)}
        path.write_text(json.dumps(settings | {"eos_token_id": sorted(ends)}))
        return folder

    return cache(ending)


def by_transformers(folder, options):
    model, tokenizer = load_reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    options = {_THEIR_NAMES.get(key, key): value for key, value in options.items()}
    for text in TEXTS:
        given = tokenizer(text, return_tensors="pt").input_ids
        whole = model.generate(given, max_new_tokens=LENGTH, tokenizer=tokenizer, **options)
        yield whole[0, 1 if model.config.is_encoder_decoder else given.shape[1] :].tolist()


def ours(folder, options, *overrides):
    model = load(None, list(overrides), backbone=folder)
    tokens = [x.tokens for x in model.generate(TEXTS, tokens_to_generate=LENGTH, **options)]
    assert model.predictor.runner.manager.slots_held == 0
    return tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"num_beams": 4}),
        ("gpt2", {"num_beams": 3, "length_penalty": 2.0}),
        ("gpt2", {"num_beams": 2, "length_penalty": 2.0, "early_stopping": True}),
        ("gpt2", {"num_beams": 3, "length_penalty": 0.0, "min_tokens_to_generate": 4}),
        ("t5", {"num_beams": 4, "repetition_penalty": 1.5}),
        ("flan-t5", {"num_beams": 5}),
        ("mistral", {"num_beams": 3}),
        ("qwen3_5", {"num_beams": 3}),
    ],
)
def test_the_tokens_are_transformers(ending, name, options):
    assert ours(ending(name), options) == list(by_transformers(ending(name), options))


def test_beams_find_other_answers_than_greedy_decoding_and_end_at_an_end_string(tiny):
    folder, options = tiny("gpt2"), {"num_beams": 3, "repetition_penalty": 3.0}
    assert ours(folder, options) != ours(folder, {})
    (whole,) = load(backbone=folder).generate(TEXTS[0], tokens_to_generate=LENGTH, **options)
    options["end_strings"] = [next(x for x in whole.text[1:] if x.isascii() and x.isalpha())]
    assert ours(folder, options) == list(by_transformers(folder, options))


def test_a_calls_way_of_decoding_replaces_the_tasks(tiny):
    def tokens(stored, **options):
        model = load(None, [f"inference.{x}" for x in stored], backbone=tiny("gpt2"))
        return model.generate(TEXTS[0], seed=1, **options)[0].tokens

    assert tokens(["num_beams=3"], temperature=0.5) == tokens([], temperature=0.5)
    assert tokens(["temperature=0.5"], num_beams=3) == tokens(["num_beams=3"])


def test_a_search_that_is_preempted_starts_again(tiny):
    model = load(backbone=tiny("gpt2"))
    expected = model.generate(TEXTS[0], num_beams=3)
    manager, engine = model.predictor.runner.manager, model.predictor.new_engine(EngineLimits())
    router = model._router({}, None, {"num_beams": 3})
    engine.add_request(0, router.request_for(Record("here", {"prompt": TEXTS[0]})))
    assert not any(engine.step() for _ in range(5))
    manager.free(*manager.allocations)
    outputs = [output for _ in range(30) for output in engine.step()]
    assert [outputs[-1].result] == expected


def test_searches_take_turns_in_a_small_cache(tiny):
    options = {"num_beams": 3}
    assert ours(tiny("gpt2"), options, "model.kv_cache_tokens=45") == ours(tiny("gpt2"), options)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("gpt2", {"temperature": 0.5}, "cannot be used with sampling"),
        ("gpt2", {"regex": "a+"}, "cannot be used with regex"),
        ("gpt2", {"num_beams": 40}, "no room for 40 beams"),
        ("phi3", {}, "beams cannot pass position 22"),
    ],
)
def test_what_beams_cannot_do_is_refused(tiny, name, options, reason):
    model = load(None, ["model.kv_cache_tokens=200"], backbone=tiny(name))
    with pytest.raises(UserError, match=reason):
        model.generate(TEXTS[0], **{"num_beams": 2} | options)
