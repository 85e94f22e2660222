"""Grammars that break llguidance end their own answers, and leave all others as they were."""

import json
import subprocess
import sys
from dataclasses import replace
from typing import Literal

import psutil
import pytest
from pydantic import Field, create_model

from megatron_ptune import UserError, load
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.sampling_params import Grammar
from megatron_ptune.inference.engine import drawing, grammar_worker, model_runner
from megatron_ptune.inference.engine.grammar_process import GrammarAnswer, GrammarProcess
from megatron_ptune.inference.engine.requests import RequestBuilder
from tests.support.processes import wait_until
from tests.support.runs import records

ROWS = records(3)
SAMPLED = {"temperature": 2.0, "seed": 1, "tokens_to_generate": 20}
BYTES = [bytes([x]) for x in range(128)]
SLOW = "a?" * 25_000
# The real worker, whose every mask first takes a set time, whatever the machine's speed or load.
DELAYED_WORKER = """
import runpy, time
worker = runpy.run_path({path!r})
names, next_tokens = worker["_main"].__globals__, worker["_next_tokens"]

def delayed(matcher, vocabulary):
    time.sleep({waiting})
    end = time.process_time() + {working}
    while time.process_time() < end:
        sum(range(10_000))
    return next_tokens(matcher, vocabulary)

names["_next_tokens"] = delayed
worker["_main"](worker["Connection"](0))
"""


def chain(length):
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


def product(factors):
    choices = [[{"properties": {f"a{n}": {"const": x}}} for x in range(4)] for n in range(factors)]
    return {"type": "object", "allOf": [{"anyOf": x} for x in choices]}


def workers():
    children = psutil.Process().children(recursive=True)
    living = (x for x in children if x.status() != psutil.STATUS_ZOMBIE)
    return {x for x in living if grammar_worker.__file__ in x.cmdline()}


def allowed(reply):
    return "".join(chr(x) for x in range(128) if reply[0][x // 8] >> x % 8 & 1)


@pytest.fixture(scope="module")
def model(tuned):
    return load(tuned("gpt2"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": chain(3000)}, "nested too deeply"),
        ({"json_schema": product(20)}, "too large"),
        ({"json_schema": {"allOf": [{"$ref": "#"}, {"type": "object"}]}}, "circular"),
        ({"json_schema": {"title": "a" * 500_000}}, "limit is 500,000"),
        ({"regex": "a?" * 50_000}, "limit is 60,000"),
        ({"regex": SLOW}, "more than (0.5 s|768 MB)"),
        ({"regex": "abc" + "(a|b?)" * 3000}, "too complex|cannot be used"),
    ],
    ids=["chain", "product", "cycle", "long-schema", "long-regex", "slow", "late"],
)
def test_a_grammar_past_a_limit_is_refused_and_the_next_one_works(model, options, words):
    with pytest.raises(UserError, match=words):
        model.generate(ROWS, **options | SAMPLED)
    assert {x.text for x in model.generate(ROWS, regex="fox", **SAMPLED)} == {"fox"}


def test_large_models_of_pydantics_are_within_the_limits(model):
    inner = create_model("Wide", **{f"field_{n}": (int | None, None) for n in range(600)})
    labels = Literal[tuple(f"label {n}" for n in range(2000))]
    for level in range(30):
        fields = {f"text_{n}": (str, Field(description="word " * 40)) for n in range(10)}
        inner = create_model(f"Level{level}", inner=(inner, ...), **fields)
    schema = create_model("Top", label=(labels, ...), rest=(list[inner], ...)).model_json_schema()
    (answer,) = model.generate(ROWS[0], json_schema=schema, tokens_to_generate=30)
    assert answer.text.replace(" ", "").startswith('{"label":"label')


def test_a_crash_in_a_step_ends_one_answer_and_changes_no_other(model, monkeypatch):
    """A fatal grammar is slipped past the check, and joins while the others are running."""
    options = {"regex": "([a-e]{3} ){30}"} | SAMPLED
    expected = [x.text for x in model.generate(ROWS, **options)]
    for_row, requests = RequestBuilder.for_row, []
    monkeypatch.setattr(
        RequestBuilder, "for_row", lambda *x: requests.append(for_row(*x)) or requests[-1]
    )
    model.generate(ROWS, **options)
    fatal = Grammar("json_schema", json.dumps(chain(3000)), "")
    engine, outputs = model.predictor.new_engine(EngineLimits()), []
    for number, request in enumerate(requests):
        engine.add_request(number, request)
        outputs += engine.step()
        engine.add_request(-1, replace(request, params=replace(request.params, grammar=fatal)))
        outputs += engine.step()
    while engine.num_unfinished:
        outputs += engine.step()
    assert [x.request_id for x in outputs if isinstance(x.error, UserError)] == [-1] * 3
    assert [x.result.text for x in outputs if x.result] == expected


@pytest.mark.parametrize("victims", ["fork", "both"])
def test_an_answer_goes_on_after_its_worker_is_killed(victims):
    others, process = workers(), GrammarProcess(BYTES)
    answer = GrammarAnswer(Grammar("regex", "a[bc]d", ""), [ord("a")])
    assert allowed(*process.next_tokens([answer])) == "bc"
    ours = workers() - others
    for worker in [x for x in ours if victims == "both" or x.parent() in ours]:
        worker.kill()
    answer.tokens.append(ord("c"))
    assert allowed(*process.next_tokens([answer])) == "d"
    ours = workers() - others
    del process
    wait_until(lambda: not workers() & ours)


@pytest.fixture
def replies_after(monkeypatch, tmp_path):
    def replies_after(tokens, working=0, waiting=0):
        script, path = tmp_path / "worker.py", grammar_worker.__file__
        script.write_text(DELAYED_WORKER.format(path=path, working=working, waiting=waiting))
        monkeypatch.setattr(grammar_worker, "__file__", str(script))
        process, answer = GrammarProcess(BYTES), GrammarAnswer(Grammar("regex", "a+", ""))
        for _ in range(tokens):
            yield from process.next_tokens([answer])
            answer.tokens.append(ord("a"))

    return replies_after


def test_tokens_that_are_too_slow_use_up_the_time_in_hand(replies_after):
    replies = enumerate(replies_after(10, working=0.2))
    number, problem = next((n, x) for n, x in replies if isinstance(x, str))
    assert number > 1
    assert "0.05 s a token" in problem


@pytest.mark.parametrize(
    ("tokens", "delay"), [(35, {"working": 0.02}), (1, {"waiting": 0.7})], ids=["long", "busy"]
)
def test_neither_a_long_answer_nor_a_busy_machine_uses_it_up(replies_after, tokens, delay):
    assert all("a" in allowed(reply) for reply in replies_after(tokens, **delay))


def test_masks_are_worked_out_after_the_layers_have_been_launched(model, monkeypatch):
    """A GPU would otherwise stand idle meanwhile."""
    calls = []

    def noting(function):
        return lambda *x: calls.append(function.__name__) or function(*x)

    runner = model_runner.ModelRunner
    monkeypatch.setattr(runner, "_forward", noting(runner._forward))
    monkeypatch.setattr(drawing, "update_masks", noting(drawing.update_masks))
    model.generate(ROWS[0], regex="[a-z]{90}", tokens_to_generate=2)
    assert calls == ["_forward", "update_masks"] * 2


def test_llguidance_is_never_loaded_beside_the_engine():
    module = "megatron_ptune.inference.engine.grammars"
    code = f"import sys, {module}; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
