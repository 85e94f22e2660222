"""Tool calls and reasoning, through OpenAI's client."""

import json
import re

import openai
import pytest
import transformers

from tests.support.call_templates import tool
from tests.support.caller import TOOLS
from tests.support.chats import turns

NAMED = {"type": "function", "function": {"name": "tide"}}
STRICT = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
FLAT = [{"type": "function", **TOOLS[0]["function"]}]
NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}


def with_properties(properties):
    parameters = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]


def parts(choice):
    message = choice.message
    ports = [json.loads(x.function.arguments)["port"] for x in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, ports, choice.finish_reason


@pytest.mark.parametrize("model", ["caller", "agent"])
@pytest.mark.parametrize(
    ("question", "options", "expected"),
    [
        ("Tide?", {}, (None, None, ["Looe"], "tool_calls")),
        ("Hi", {}, (None, "Hello.", [], "stop")),
        ("Both?", {}, (None, "Wait.", ["Looe", "Wick"], "tool_calls")),
        ("Both?", {"parallel_tool_calls": False}, (None, "Wait.", ["Looe"], "tool_calls")),
        ("Both?", {"tools": STRICT}, (None, "Wait.", ["Looe", "Wick"], "tool_calls")),
        ("Tide?", {"tool_choice": NAMED}, (None, None, ["Looe"], "tool_calls")),
        ("Tide?", {"tool_choice": "none"}, (None, "No idea.", [], "stop")),
        ("Moon?", {}, (None, "<fn>moon<with>{}", [], "stop")),
        ("Port?", {}, (None, None, ["Rye"], "tool_calls")),
        ("Sum?", {}, ("Six sevens.", "42", [], "stop")),
        ("Sum?", {"response_format": NUMBER}, ("Six sevens.", "42", [], "stop")),
        (
            "Sum?",
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
            (None, "Many.", [], "stop"),
        ),
    ],
)
def test_a_reply_has_the_same_parts_whole_and_streamed(agent, model, question, options, expected):
    body = {"model": model, "messages": turns(question), "tools": TOOLS, "max_tokens": 80} | options
    assert parts(agent.client.chat.completions.create(**body).choices[0]) == expected
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in agent.client.chat.completions.create(**body, stream=True):
        state.handle_chunk(chunk)
    assert parts(state.current_completion_snapshot.choices[0]) == expected


@pytest.mark.parametrize(("limit", "reason"), [(80, "tool_calls"), (12, "length")])
def test_a_bound_call_is_streamed_as_it_is_written(agent, limit, reason):
    options = {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": limit, "stream": True}
    choices = [x.choices[0] for x in agent.chat("caller", turns("Tide?"), **options)]
    first, *others = (call for x in choices for call in x.delta.tool_calls or ())
    assert (first.function.name, first.type, choices[-1].finish_reason) == (
        "tide",
        "function",
        reason,
    )
    assert {(x.id, x.function.name, x.index) for x in others} == {(None, None, 0)}
    arguments = "".join(x.function.arguments for x in (first, *others))
    assert '{"port": "Looe"}'.startswith(arguments)
    assert arguments.endswith("}") == (reason == "tool_calls")
    assert not any(x.delta.content for x in choices)


def test_a_call_is_answered_and_its_result_is_read(agent):
    messages = turns("Tide?")
    message = agent.chat("agent", messages, tools=TOOLS).choices[0].message
    (call,) = message.tool_calls
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "six"}]
    assert agent.chat("agent", messages, tools=TOOLS).choices[0].message.content == "At six."
    both = agent.chat("caller", turns("Both?"), tools=TOOLS).choices[0].message.tool_calls
    assert len({call.id, *(x.id for x in both)}) == 3


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Hi", {"tools": TOOLS, "tool_choice": NAMED}),
        ("Moon?", {"tools": TOOLS, "tool_choice": "required"}),
        ("Port?", {"tools": STRICT}),
    ],
)
def test_a_bound_call_fits_its_schema_whatever_the_model_has_learned(agent, question, options):
    (choice,) = agent.chat("caller", turns(question), max_tokens=200, **options).choices
    _, text, ports, reason = parts(choice)
    assert (text, reason) == (None, "tool_calls")
    assert {*ports} <= {"Looe", "Wick"}


def test_a_request_without_tools_gets_a_call_as_text(agent, caller_folder):
    opening = transformers.AutoTokenizer.from_pretrained(caller_folder).convert_tokens_to_ids(
        "<fn>"
    )
    options = {"logit_bias": {opening: 100}, "max_tokens": 1}
    assert parts(agent.chat("caller", turns("Tide?"), **options).choices[0])[1:3] == ("<fn>", [])


def test_null_properties_are_none(agent):
    reply = agent.chat("agent", turns("Tide?"), tools=with_properties(None), tool_choice=NAMED)
    assert reply.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_a_completion_has_its_call_as_text(agent):
    (choice,) = agent.complete("agent", "Tide?", {"fields": {"tools": TOOLS}}).choices
    assert (choice.text, choice.finish_reason) == ('<fn>tide<with>{"port": "Looe"}', "stop")


def test_a_tasks_usual_length_does_not_cut_its_calls(agent):
    (choice,) = agent.chat("agent", turns("Both?"), tools=TOOLS).choices
    assert parts(choice)[2:] == (["Looe", "Wick"], "tool_calls")


def test_a_response_is_cut_unless_that_is_disabled(agent):
    body = {"model": "agent", "input": turns("plum " * 3000, "ok", "Hi"), "max_output_tokens": 9}
    assert agent.client.responses.create(**body, truncation="auto").truncated
    with pytest.raises(openai.BadRequestError, match="longer than"):
        agent.client.responses.create(**body, truncation="disabled")


def test_a_call_that_is_cut_off_is_text(agent):
    (choice,) = agent.chat("agent", turns("Tide?"), tools=TOOLS, max_tokens=3).choices
    _, text, ports, reason = parts(choice)
    assert (text[:4], ports, reason) == ("<fn>", [], "length")


def test_log_probabilities_are_those_of_the_answer_after_the_reasoning(agent):
    (choice,) = agent.chat("caller", turns("Sum?"), tools=TOOLS, logprobs=True).choices
    assert "".join(x.token for x in choice.logprobs.content) == "42"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("agent", {"tool_choice": "required"}, "tool_choice: asks for a call"),
        ("agent", {"tools": [tool("tides")], "tool_choice": NAMED}, "Did you mean 'tides'"),
        ("agent", {"tools": TOOLS * 2}, "two functions of one name"),
        ("agent", {"tools": [{"type": "web_search"}]}, "tools.0"),
        ("agent", {"tools": [tool("tide", ["a"], a={"type": "str"})], "tool_choice": NAMED}, "str"),
        ("agent", {"tools": TOOLS, "tool_choice": NAMED, "min_tokens": 2}, "min_tokens"),
        ("agent", {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ("agent", {"chat_template_kwargs": {"documents": 3}}, "cannot set 'documents'"),
        ("agent", {"tools": with_properties([{}]), "tool_choice": NAMED}, "tools cannot be used"),
        ("agent", {"reasoning_effort": "low"}, "does not read it"),
        ("agent", {"logit_bias": {"99999": 1}}, "has the id 99999"),
        ("route", {"tools": TOOLS}, "no messages_field"),
        ("route", {"frequency_penalty": 1}, "not for a task that has choices"),
    ],
)
def test_what_cannot_be_honoured_is_refused(agent, model, options, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        agent.chat(model, turns("Hi"), options)
    assert message in refusal.value.body["message"]


def test_what_cannot_change_an_answer_is_taken(agent):
    hints = {"metadata": {"a": "b"}, "user": "u", "service_tier": "auto", "store": False}
    hints |= {"prompt_cache_key": "k", "safety_identifier": "u", "modalities": ["text"]}
    reply = agent.chat("route", turns("Hi"), temperature=2, n=8, **hints)
    assert {choice.message.content for choice in reply.choices} == {"Hello."}


def test_each_reply_names_the_version_that_answered(agent):
    listed = {model.id: model.system_fingerprint for model in agent.client.models.list()}
    assert len({*listed.values()}) == 3
    for name, fingerprint in listed.items():
        assert re.fullmatch("fp_[0-9a-f]{12}", fingerprint)
        assert f"{name} is {fingerprint}" in agent.log
        replies = [agent.chat(name, turns("Hi"), max_tokens=9), agent.complete(name, "Hi")]
        replies += agent.chat(name, turns("Hi"), max_tokens=9, stream=True)
        replies.append(agent.client.responses.create(model=name, input="Hi", max_output_tokens=9))
        assert {reply.system_fingerprint for reply in replies} == {fingerprint}


def respond(agent, streams, **body):
    if not streams:
        return agent.client.responses.create(model="caller", tools=FLAT, **body)
    with agent.client.responses.stream(model="caller", tools=FLAT, **body) as stream:
        text = "".join(x.delta for x in stream if x.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert text == response.output_text
    return response


@pytest.mark.parametrize("streams", [False, True])
def test_responses_have_calls_results_and_reasoning_as_items(agent, streams):
    (call,) = respond(agent, streams, input="Tide?").output
    assert (call.type, call.name, call.arguments) == ("function_call", "tide", '{"port": "Looe"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "six"}
    assert respond(agent, streams, input=[*turns("Tide?"), call, result]).output_text == "At six."
    both = respond(agent, streams, input="Both?").output
    assert [x.type for x in both] == ["message", "function_call", "function_call"]
    (bound,) = respond(agent, streams, input="Tide?", tool_choice="required").output
    assert (bound.arguments, bound.status) == (call.arguments, "completed")
    response = respond(agent, streams, input="Sum?")
    (reasoning, message), usage = response.output, response.usage
    assert 0 < usage.input_tokens_details.cached_tokens < usage.input_tokens
    assert 1 < usage.output_tokens - usage.output_tokens_details.reasoning_tokens < 6
    assert (reasoning.content[0].text, message.content[0].text) == ("Six sevens.", "42")


def test_a_response_says_when_it_is_cut_off_and_what_it_cannot_store(agent):
    cut = respond(agent, False, input="Hi", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation as input"):
        respond(agent, False, input="Hi", previous_response_id=cut.id)
    with pytest.raises(openai.BadRequestError, match="max_output_tokens: is 9,000"):
        respond(agent, False, input="Hi", max_output_tokens=9000)
