import pytest

from megatron_ptune import load, train
from tests.support.caller import LOOP, TOOLS, train_nearly_nothing, write_caller
from tests.support.chats import CONVERSATION_TEMPLATES, with_conversations, write_chat_model
from tests.support.processes import ptune
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    records,
    write_rows,
)
from tests.support.servers import serving

PAIR_TASK = KIND_TASK | {
    "taskname": "pair",
    "prompt_template": "<|VIRTUAL_PROMPT_0|>{word} in {text}{? ({hint})?}: {label}",
}


@pytest.fixture(scope="session")
def backbone(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny-chat"
    return write_chat_model(tiny("llama3"), folder, CONVERSATION_TEMPLATES["tools"])


@pytest.fixture(scope="session")
def archives(backbone, tmp_path_factory):
    """Shallow tasks, deep ones, and one of conversations."""
    folder = tmp_path_factory.mktemp("archives")
    picky = DEEP_TASKS[0] | {"taskname": "pick", "choices": "auto"}
    chat = with_conversations(make_config(folder / "chat", backbone))
    chat["model"]["task_templates"] = [{"taskname": "chat", "messages_field": "messages"}]
    shallow = make_config(folder / "shallow", backbone, tasks=[KIND_TASK, ECHO_TASK, PAIR_TASK])
    rows = records(11, ["kind", "echo", "pair"])
    rows[2]["hint"] = "alive"
    write_rows(folder / "shallow" / "train.jsonl", rows)
    configs = [
        shallow,
        make_config(folder / "deep", backbone, DEEP, [DEEP_TASKS[1] | {"taskname": "deep"}, picky]),
        chat,
    ]
    return list(map(train, configs))


@pytest.fixture(scope="session")
def library(archives, tmp_path_factory):
    """The same tasks, without a server."""
    merged = tmp_path_factory.mktemp("merged") / "all.ptune"
    ptune("prompts", "merge", *archives, "--output", merged)
    return load(merged)


@pytest.fixture(scope="session")
def server(archives):
    limits = ["--max-body-bytes=20000", "--max-queue=60", "inference.max_batch_size=4"]
    with serving(*archives, *limits, "model.kv_cache_tokens=200") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def caller_folder(tiny, tmp_path_factory):
    return write_caller(tiny("llama3"), tmp_path_factory.mktemp("agent") / "caller")


@pytest.fixture(scope="session")
def agent(caller_folder):
    """A server of a backbone that calls tools, and of two tasks that change next to nothing."""
    backbone, folder, archives = caller_folder, caller_folder.parent, []
    tasks = [
        ({"taskname": "agent", "messages_field": "messages"}, [{"messages": LOOP, "tools": TOOLS}]),
        (
            {"taskname": "route", "user": "{text}", "answer_field": "label", "choices": "auto"},
            [{"text": "Hi", "label": x} for x in ("Hello.", "Never.")],
        ),
    ]
    for task, rows in tasks:
        archives.append(train_nearly_nothing(backbone, folder / task["taskname"], task, rows))
    with serving(*archives, "model.kv_cache_tokens=8000") as server:
        yield server
        assert "Traceback" not in server.log
