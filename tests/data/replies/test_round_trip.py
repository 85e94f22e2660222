"""What a chat template writes is read back: reasoning, text and tool calls."""

from random import Random

import pytest

from megatron_ptune.inference.engine.reply_grammar import ToolChoice
from tests.support.call_templates import (
    CALLS,
    ONE_CALL_ALONE,
    REASONING,
    UNREADABLE,
    Templates,
    call,
    calling,
    template_of,
    tool,
)
from tests.support.chats import turns

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
VALUES = {
    "text": (TEXT, ["Looe", "", "12", "true", ' a "b"\n\n<c> \\ ', "{'é': 1}", "潮"]),
    "number": (NUMBER, [7, -0.5, 1e30]),
    "flag": ({"type": "boolean"}, [True, False]),
    "maybe": ({"anyOf": [NUMBER, {"type": "null"}]}, [None, 3]),
    "list": ({"type": "array"}, [[], ["a", 1, {"b": None}]]),
    "object": ({"type": "object"}, [{}, {"name": "x", "arguments": {}}]),
}
TOOLS = [tool(x, **{k: schema for k, (schema, _) in VALUES.items()}) for x in ("tide", "a.b-c")]
TIDE = call("tide", text="Looe")


@pytest.fixture(scope="module")
def templates(tiny, tmp_path_factory):
    return Templates(tiny("llama3"), tmp_path_factory.mktemp("replies"))


def read(templates, form, turn, change=lambda text: text):
    builder, tokenizer = templates.builder(template_of(CALLS[form])), templates.tokenizer
    written = templates.theirs.decode(templates.learned(builder, turn, TOOLS))
    tokens = tokenizer.encode(tokenizer.trust(change(written)))
    return templates.read(builder.for_row(templates.question(TOOLS)), tokens)


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize(("seed", "form"), list(enumerate(CALLS)))
def test_a_turn_is_read_as_it_was_written(templates, seed, form, is_bound):
    random, reasoning = Random(seed), list(REASONING)[seed % len(REASONING)]
    builder = templates.builder(template_of(CALLS[form], reasoning))
    choice = ToolChoice(strict=frozenset(["tide"] * is_bound))
    request = builder.for_row(templates.question(TOOLS), tools=choice)

    def draw_call():
        keys = random.sample(list(VALUES), random.randint(0, 4))
        name = random.choice(TOOLS)["function"]["name"]
        return call(name, **{key: random.choice(VALUES[key][1]) for key in keys})

    for _ in range(20):
        is_alone = form in ONE_CALL_ALONE
        calls = [draw_call() for _ in range(random.randint(0, 1 if is_alone else 3))]
        has_text = not calls or (not is_alone and random.random() < 0.5)
        text = random.choice(["One moment.", "a < b {c}", "[1] é"]) if has_text else ""
        thought = "" if reasoning == "none" else random.choice(["", "Hm, <call> it?"])
        turn = calling(*calls, content=text, **({"reasoning_content": thought} if thought else {}))
        reply = templates.read(request, templates.learned(builder, turn, TOOLS))
        assert (reply.reasoning, reply.text, list(reply.calls)) == (thought, text, calls)
        assert not reply.has_invalid_call
        for one, pieces in zip(calls, templates.streamed, strict=True):
            if len(one["function"]["arguments"]) > 1:
                assert (len(pieces) > 1) == is_bound


@pytest.mark.parametrize("form", CALLS)
def test_what_is_no_valid_call_comes_back_as_text(templates, form):
    unknown = read(templates, form, calling(TIDE), lambda x: x.replace("tide", "moon"))
    cut = read(templates, form, calling(TIDE), lambda x: x[: x.index("Looe") + 4])
    for reply, name in [(unknown, "moon"), (cut, "tide")]:
        assert (reply.calls, reply.has_invalid_call) == ((), True)
        assert name in reply.text
        assert "Looe" in reply.text
        assert f"{name}call0" not in reply.text


@pytest.mark.parametrize("value", ["NaN", '"\\ud83d"', '1}, "lost": {"a": 1'])
def test_arguments_that_a_client_could_not_use_are_no_call(templates, value):
    reply = read(templates, "json-in-tags", calling(TIDE), lambda x: x.replace('"Looe"', value))
    assert (reply.calls, reply.has_invalid_call) == ((), True)


def test_a_valid_call_is_kept_beside_an_invalid_one(templates):
    turn = calling(call("a.b-c"), TIDE)
    reply = read(templates, "json-in-tags", turn, lambda x: x.replace("a.b-c", "moon"))
    assert (list(reply.calls), reply.has_invalid_call) == ([TIDE], True)
    assert reply.text == '<call>\n{"name": "moon", "arguments": {}}\n</call>'


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("json-in-tags", "\n", ""),
        ("json-list", ', "id": "call00000"', ""),
        ("parted-by-tokens", "<id>call00000", ""),
        ("bare-json", "parameters", "arguments"),
    ],
)
def test_models_may_stray_a_little_from_their_template(templates, form, old, new):
    def stray(text):
        assert old in text
        return text.replace(old, new)

    reply = read(templates, form, calling(TIDE), stray)
    assert (reply.text, list(reply.calls)) == ("", [TIDE])


def test_a_token_that_is_spelt_in_letters_opens_no_call(templates):
    builder = templates.builder(template_of(CALLS["parted-by-tokens"]))
    request, text = builder.for_row(templates.question(TOOLS)), "<fn>tide<with>{}"
    reply = templates.read(request, templates.tokenizer.encode(text))
    assert (reply.text, reply.calls) == (text, ())


def test_an_answer_in_json_is_no_call_without_tools(templates):
    builder = templates.builder(template_of(CALLS["bare-json"]))
    text = '{"name": "tide", "parameters": {}}'
    request = builder.for_row(templates.question([]))
    assert templates.read(request, templates.tokenizer.encode(text))[:4] == (text, "", (), False)


def test_reasoning_that_is_cut_off_is_no_answer(templates):
    builder, tokens = templates.builder(template_of(None, "opened")), templates.tokenizer.encode
    reply = templates.read(builder.for_row(templates.question([])), tokens("Let me see"))
    assert (reply.reasoning, reply.text) == ("Let me see", "")
    direct = templates.question([], chat_template_kwargs={"enable_thinking": False})
    reply = templates.read(builder.for_row(direct), tokens("Let me see"))
    assert (reply.reasoning, reply.text) == ("", "Let me see")


def test_a_form_that_loses_its_values_types_stays_text_and_gets_no_call_scores(templates, caplog):
    builder = templates.builder(template_of(UNREADABLE))
    request = builder.for_row(templates.question(TOOLS))
    reply = templates.read(request, templates.learned(builder, calling(TIDE), TOOLS))
    assert (reply.text, reply.calls) == ("<fn>[tide(text=Looe, )]", ())
    row = templates.question(TOOLS, messages=[*turns("Go."), calling(TIDE)])
    (turn,) = builder.encoder.asked_turns(row)
    assert (turn.reply.text, turn.has_tools) == (reply.text, False)
    assert "chat_template: built-in-tools" in caplog.text
