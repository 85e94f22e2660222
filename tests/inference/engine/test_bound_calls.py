"""Whatever a model would write under a reply's grammar is a call that fits its schema."""

import json
from random import Random

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from megatron_ptune.inference.engine.grammars import GrammarMatcher, update_masks
from megatron_ptune.inference.engine.reply_grammar import ToolChoice
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.utils.errors import UserError
from tests.support.call_templates import (
    CALLS,
    ONE_CALL_ALONE,
    REASONING,
    Templates,
    call,
    calling,
    template_of,
    tool,
)


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Place(Arguments):
    north: bool


class Tide(Arguments):
    port: str = Field(max_length=4)
    days: int = Field(1, ge=1, le=30)
    code: str | None = Field(None, pattern="^[a-c]{2}/$")
    place: Place


MODELS = {"tide": Tide, "clock": Arguments}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": model.model_json_schema()}}
    for name, model in MODELS.items()
]
TIDE = call("tide", port="Looe", days=2, place={"north": True})
REQUIRED, STRICT = ToolChoice("required"), ToolChoice(strict=frozenset(MODELS))
NUMBER = json.dumps({"type": "integer", "minimum": 10, "maximum": 99})


@pytest.fixture(scope="module")
def templates(tiny, tmp_path_factory):
    return Templates(tiny("llama3"), tmp_path_factory.mktemp("bound"))


def follow(templates, request, choose):
    """Returns the matcher and the tokens that `choose` takes, until it gives None."""
    tokenizer, params, tokens = templates.tokenizer, request.params, []
    matcher = GrammarMatcher(params.grammar, tokenizer, params.stop_tokens)
    while True:
        update_masks([matcher], [matcher], tokenizer)
        if (token := choose(matcher.allowed, len(tokens))) is None:
            return matcher, tokens
        assert matcher.judge(ScoredToken(token)).objection is None
        tokens.append(token)


def drawn(templates, request, random):
    ends = list(request.params.stop_tokens)

    def choose(allowed, count):
        assert count < 2000
        if allowed[ends].any() and random.random() < 0.7:
            return None
        allowed[ends] = False
        return int(random.choice(np.flatnonzero(allowed))) if allowed.any() else None

    matcher, tokens = follow(templates, request, choose)
    return templates.read(request, tokens, matcher)


def allows(templates, request, tokens):
    def choose(allowed, count):
        return tokens[count] if count < len(tokens) and allowed[tokens[count]] else None

    matcher, taken = follow(templates, request, choose)
    return taken == tokens and matcher.allowed[list(request.params.stop_tokens)].all()


@pytest.mark.parametrize("form", CALLS)
def test_any_required_call_fits_its_schema(templates, form):
    builder, random, names = templates.builder(template_of(CALLS[form])), Random(0), set()
    request = builder.for_row(templates.question(TOOLS), tools=REQUIRED)
    for _ in range(8):
        reply = drawn(templates, request, random)
        assert (reply.text, reply.has_invalid_call, bool(reply.calls)) == ("", False, True)
        for function in (x["function"] for x in reply.calls):
            MODELS[function["name"]].model_validate(function["arguments"])
            names.add(function["name"])
    assert names == {*MODELS}


@pytest.mark.parametrize(("number", "form"), list(enumerate(CALLS)))
def test_the_grammar_allows_what_is_learned_and_chosen(templates, number, form):
    reasoning = list(REASONING)[(number + 1) % len(REASONING)]
    builder = templates.builder(template_of(CALLS[form], reasoning))
    thought = {} if reasoning == "none" else {"reasoning_content": "Hm."}
    turns = {
        "tide": calling(TIDE, **thought),
        "clock": calling(call("clock")),
        "unfit": calling(call("tide", port="Looe")),
        "text": calling(content="No <b>need</b>.", **thought),
    }
    if form not in ONE_CALL_ALONE:
        turns |= {"both": calling(TIDE, call("clock")), "said": calling(TIDE, content="Wait.")}
    expected = {
        REQUIRED: {"tide", "clock", "both"},
        ToolChoice("required", parallel=False): {"tide", "clock"},
        ToolChoice("required", name="clock"): {"clock"},
        STRICT: turns.keys() - {"unfit"},
        ToolChoice(strict=frozenset({"clock"})): turns.keys(),
    }
    tokens = {name: templates.learned(builder, turn, TOOLS) for name, turn in turns.items()}
    for choice, names in expected.items():
        request = builder.for_row(templates.question(TOOLS), tools=choice)
        assert {x for x in turns if allows(templates, request, tokens[x])} == names & turns.keys()


@pytest.mark.parametrize("reasoning", list(REASONING)[1:])
def test_a_schema_binds_only_the_answer(templates, reasoning):
    builder = templates.builder(template_of(CALLS["json-in-tags"], reasoning), json_schema=NUMBER)
    request = builder.for_row(templates.question(TOOLS))

    def tokens(*calls, content=""):
        turn = calling(*calls, content=content, reasoning_content="No JSON here.")
        return templates.learned(builder, turn, TOOLS)

    assert allows(templates, request, tokens(content="42"))
    assert allows(templates, request, tokens(TIDE))
    assert not allows(templates, request, tokens(content="420"))
    matcher = GrammarMatcher(request.params.grammar, templates.tokenizer, ())
    reply = templates.read(request, tokens(content="42"), matcher)
    assert (reply.reasoning, reply.text) == ("No JSON here.", "42")


@pytest.mark.parametrize("choice", [REQUIRED, STRICT])
def test_a_call_may_start_as_reasoning_does(templates, choice):
    builder = templates.builder(
        template_of(CALLS["json-in-tags"].replace("call>", "tool>"), "optional")
    )
    request = builder.for_row(templates.question(TOOLS), tools=choice)
    for thought in ({}, {"reasoning_content": "Hm."}):
        assert allows(
            templates, request, templates.learned(builder, calling(TIDE, **thought), TOOLS)
        )


@pytest.mark.parametrize("value", [True, False, None])
@pytest.mark.parametrize("form", ["xml", "xml-in-tokens"])
def test_a_switch_may_be_spelt_as_its_template_does(templates, form, value):
    tools = [tool("set", ["on"], on={"type": ["boolean", "null"]})]
    builder = templates.builder(template_of(CALLS[form]))
    request = builder.for_row(templates.question(tools), tools=REQUIRED)
    assert allows(
        templates, request, templates.learned(builder, calling(call("set", on=value)), tools)
    )


def test_a_schema_that_cannot_be_compiled_is_refused(templates):
    builder, tools = templates.builder(template_of(None)), [tool("f", ["a"], a={"type": "str"})]
    with pytest.raises(UserError, match=r"tools cannot be used: .*str"):
        builder.for_row(templates.question(tools), tools=REQUIRED)
    assert builder.for_row(templates.question(tools)).params.grammar is None
