"""A request's messages reach the model whole, or are refused."""

import openai
import pytest

from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.catalog import Model
from megatron_ptune.server.openai_requests import ChatBody
from megatron_ptune.server.request_mapping import chat_requests
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.runs import CHAT_TASK, make_config, make_plan

QUESTION = {"role": "user", "content": "plum"}


def prompt_tokens(server, model, messages):
    return server.chat(model, messages, max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize("model", ["chat", "tiny-chat"])
def test_openais_forms_give_the_same_prompt(server, model):
    def conversation(role, arguments):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
        calling = {"role": "assistant", "tool_calls": [call]}
        return [{"role": role, "content": "s"}, QUESTION, calling, {"role": "tool", "content": "3"}]

    expected = prompt_tokens(server, model, conversation("system", {"n": 1}))
    assert prompt_tokens(server, model, conversation("developer", '{"n":1}')) == expected


@pytest.mark.parametrize(
    ("model", "messages", "message"),
    [
        ("chat", [QUESTION | {"name": "Ada"}], "has a speaker's name"),
        ("kind", [QUESTION | {"name": "Ada"}], "has the user's 'name'"),
        ("kind", turns("plum", system="Be brief."), "has a message of the role 'system'"),
        ("kind", turns("fox", "animal", "plum"), "reads only the text of one user message"),
    ],
)
def test_what_the_model_would_not_read_is_refused(server, model, messages, message):
    with pytest.raises(openai.BadRequestError, match=message):
        prompt_tokens(server, model, messages)


def test_a_task_takes_its_own_system_text_as_a_client_writes_it(chat_model, tmp_path):
    task = CHAT_TASK | {"system": "Say {{a}} of {word}.\n"}
    backbone = chat_model(CONVERSATION_TEMPLATES["tools"])
    plan = make_plan(make_config(tmp_path, backbone, tasks=[task]))
    builder = RequestBuilder(plan.prompts.tasks["kind"], {}, plan.backbone, plan.tokenizer)

    def prompt(system):
        body = ChatBody(model="kind", messages=turns("a", system=system), fields={"word": "fox"})
        (request,) = chat_requests(Model("kind", builder, "fp"), body)
        return request.input.decoder_ids.tolist()

    assert prompt("Say {a} of fox.") == prompt(" ") == prompt(None)
    with pytest.raises(ApiError, match="system prompt of your client switched off"):
        prompt("Say {a} of plum.")
