"""The libraries that agents are built with, each with its defaults."""

from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.caller import TOOLS
from tests.support.chats import turns
from tests.support.servers import KEY

# On a question that it has not learned, the tiny model may reason without end.
DIRECT = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


@pytest.fixture(autouse=True)
def _on_loopback_alone(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # which it would fetch on import
    monkeypatch.setenv("LITELLM_TELEMETRY", "False")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent.url}/v1")


def tide(port: str) -> str:
    """Gives the hour of the next high tide."""
    return {"Looe": "six"}[port]


class Port(BaseModel):
    name: Literal["Looe", "Wick"]


@pytest.mark.parametrize("route", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain_calls_a_tool_and_reads_its_result(agent, route):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="agent", base_url=f"{agent.url}/v1", **route).bind_tools([tide])
    calling = model.invoke("Tide?")
    result = tool(tide).invoke(calling.tool_calls[0])
    assert model.invoke([("user", "Tide?"), calling, result]).text == "At six."
    first, *others = model.stream("Tide?")
    assert [x["args"] for x in sum(others, first).tool_calls] == [{"port": "Looe"}]


def test_llamaindex_calls_a_tool_and_asks_a_task_with_choices(agent):
    from llama_index.core.llms import ChatMessage
    from llama_index.core.tools import FunctionTool
    from llama_index.llms.openai_like import OpenAILike

    def model(name):
        kind = {"is_chat_model": True, "is_function_calling_model": True}
        return OpenAILike(model=name, api_base=f"{agent.url}/v1", **kind)

    assert (
        model("agent").predict_and_call([FunctionTool.from_defaults(tide)], "Tide?").response
        == "six"
    )
    assert model("route").chat([ChatMessage("Hi")]).message.content == "Hello."


def test_litellm_streams_a_call_and_sends_its_result(agent):
    import litellm

    body = {"model": "openai/agent", "api_base": f"{agent.url}/v1", "tools": TOOLS}
    chunks = list(litellm.completion(messages=turns("Tide?"), stream=True, **body))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "six"}
    reply = litellm.completion(messages=[*turns("Tide?"), message, result], **body)
    assert reply.choices[0].message.content == "At six."


def test_instructor_gets_its_model_at_the_first_try(agent):
    import instructor

    client = instructor.from_openai(agent.client)
    port = client.create(
        model="caller", messages=turns("Hi"), response_model=Port, max_retries=0, **DIRECT
    )
    assert isinstance(port, Port)


def test_dspy_asks_tasks_and_gets_a_typed_answer(agent):
    import dspy

    def model(name, **options):
        return dspy.LM(f"openai/{name}", api_base=f"{agent.url}/v1", cache=False, **options)

    assert model("route")("Hi") == ["Hello."]
    assert model("agent")("Tide?") == ["No idea."]

    class Harbour(dspy.Signature):
        question: str = dspy.InputField()
        port: Literal["Looe", "Wick"] = dspy.OutputField()

    class Bound(dspy.LM):
        supports_response_schema = True  # which it assumes only of the models that it lists

    bound = Bound("openai/caller", api_base=f"{agent.url}/v1", cache=False, **DIRECT)
    with dspy.context(lm=bound, adapter=dspy.JSONAdapter()):
        assert dspy.Predict(Harbour)(question="Where?").port in ("Looe", "Wick")
