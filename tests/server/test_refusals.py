"""Requests that the server cannot take, and commands that it cannot start from."""

import json
import socket

import httpx
import pytest
from pydantic import ValidationError

from megatron_ptune.server.openai_requests import CompletionBody
from tests.inference.engine.test_grammar_limits import product
from tests.support.chats import turns
from tests.support.processes import exit_status

JSON = {"Content-Type": "application/json"}
KIND, BARE = {"model": "kind", "prompt": "plum"}, {"model": "tiny-chat", "prompt": "plum"}
PICK, CHAT = KIND | {"model": "pick"}, {"model": "chat", "messages": turns("plum")}
REGEX = {"response_format": {"type": "regex", "regex": "a+"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (KIND | {"frequency_penalty": 3}, "frequency_penalty", "less than or equal to 2"),
        (KIND | {"logit_bias": {"5000": 1}}, "logit_bias", "has the id 5000"),
        (KIND | {"best_of": 2}, "best_of", "not supported"),
        (KIND | {"temprature": 1}, "temprature", "not supported"),
        (KIND | {"temperature": "1"}, "temperature", "valid number"),
        (KIND | {"n": 0}, "n", "greater than"),
        (KIND | {"n": 100}, None, "Send fewer"),
        (KIND | {"stop": [""]}, "stop.0", "at least 1"),
        (KIND | {"max_tokens": 95}, "max_tokens", "has room for"),
        (KIND | {"max_tokens": 0}, "max_tokens", "echo and logprobs"),
        (KIND | {"max_tokens": 2, "min_tokens": 3}, "min_tokens", "more than max_tokens"),
        (KIND | {"prompt": "plum " * 200}, "prompt", "longer than"),
        (KIND | {"prompt": "plum " * 3000}, "prompt", "longer than the model's 96"),
        (BARE | {"prompt": "plum " * 200}, "prompt", "longer than the model's 96"),
        (KIND | {"model": "pair", "fields": {"word": "a", "hnit": "b"}}, "fields", "mean 'hint'"),
        (KIND | {"prompt": ""}, "prompt", "no input"),
        (KIND | {"prompt": [1, 2]}, "prompt", "bare backbone"),
        (KIND | {"echo": True, "logprobs": 1}, "echo", "bare backbone"),
        (KIND | {"model": "pair"}, "prompt", "all but one of word, text, hint"),
        (KIND | {"fields": {"text": "fox"}}, "prompt", "Leave it empty"),
        ({"model": "kind", "fields": {"txt": "fox"}}, "fields", "Did you mean 'text'"),
        (
            {"model": "kind", "fields": {"text": "a.wav", "text_type": "SPEECH"}},
            "fields",
            "no file",
        ),
        (KIND | schema({"type": "nothing"}), None, "json_schema cannot be used"),
        (KIND | {"response_format": {"type": "regex", "regex": "("}}, None, "regex cannot"),
        (KIND | REGEX | {"ignore_eos": True}, "ignore_eos", "cannot be used"),
        (BARE | {"prompt": [5, 10**30]}, "prompt", "knows only"),
        (BARE | {"prompt": [5] * 96}, "prompt", "too many"),
        (BARE | {"fields": {"a": 1}}, "fields", "has none"),
        (PICK | {"logit_bias": {"5": 1}}, "logit_bias", "has choices"),
        (PICK | REGEX, "response_format", "has choices"),
        (PICK | {"max_tokens": 1}, "max_tokens", "longest choice"),
        (CHAT | {"tools": [{"type": "function"}]}, "tools.0.function", "required"),
        (CHAT | {"messages": IMAGE}, "messages", "Give only text"),
        (CHAT | {"messages": turns("plum", "fruit")}, "messages", "End with the user's"),
        (CHAT | {"messages": []}, "messages", "no input"),
        (CHAT | {"model": "tiny-chat", "messages": turns(*["plum"] * 21)}, "messages", "96 tokens"),
        ({"model": "kind", "input": "plum"}, "model", "no embeddings"),
        ({"model": "kind", "input": ["a"] * 2049}, "input", "at most 2048"),
        (KIND | {"prompt": ["a"] * 2049}, "prompt", "at most 2048"),
        (BARE | {"prompt": [5, -1]}, "prompt.1", "greater than"),
        (KIND | {"stop": ["a"] * 17}, "stop", "at most 16"),
        (KIND | {"fields": {"text": json.loads("[" * 99 + "]" * 99)}}, None, "more than 100 deep"),
        (KIND | schema(product(20)), None, "json_schema cannot be used"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, body, param, words):
    route = "chat/completions" if "messages" in body else "completions"
    response = server.http.post(f"/v1/{'embeddings' if 'input' in body else route}", json=body)
    error = error_of(response, 400)
    assert error["param"] == param
    assert words in error["message"]


def test_values_that_change_nothing_are_taken(server):
    neutral = {"presence_penalty": 0.0, "logit_bias": {}, "best_of": 1, "top_k": -1, "top_p": 1}
    neutral |= {"stop": None, "user": "me", "response_format": {"type": "text"}}
    plain, wordy = (
        server.http.post("/v1/completions", json=x).json() for x in (KIND, KIND | neutral)
    )
    assert wordy["choices"] == plain["choices"]


@pytest.mark.parametrize(
    ("content", "headers", "words"),
    [
        ('{"model": "kind",', JSON, "not valid JSON"),
        ('{"model": "kind", "prompt": "a"}', {"Content-Type": "text/plain"}, "Content-Type"),
        ("[" * 5000, JSON, "pars"),
        ('{"model": "kind", "prompt": "\\ud800"}', JSON, "not valid Unicode"),
        ('{"model": "kind", "prompt": "a", "temperature": NaN}', JSON, "temperature"),
        (b'{"model": "kind", "prompt": "caf\xe9"}', JSON, "not UTF-8"),
    ],
    ids=["cut", "no-json", "deep", "surrogate", "nan", "latin-1"],
)
def test_a_malformed_body_gets_a_400(server, content, headers, words):
    response = server.http.post("/v1/completions", content=content, headers=headers)
    assert words in error_of(response, 400)["message"]


def test_what_is_not_there_gets_a_404_or_a_405(server):
    error = error_of(server.http.post("/v1/completions", json=KIND | {"model": "knid"}), 404)
    assert (error["code"], "Did you mean 'kind'?" in error["message"]) == ("model_not_found", True)
    error_of(server.http.get("/v1/files"), 404)
    error_of(server.http.get("/v1/completions"), 405)


@pytest.mark.parametrize("content", [b" " * 20_001, iter([b" " * 9000] * 3)], ids=["", "chunked"])
def test_a_body_over_the_limit_gets_a_413(server, content):
    response = server.http.post("/v1/completions", content=content, headers=JSON)
    assert "20,000 bytes" in error_of(response, 413)["message"]


@pytest.mark.parametrize(
    ("changes", "complaints"),
    [({"prompt": [None] * 2000}, 4), ({f"{n}": 0 for n in range(10_000)}, 1)],
    ids=["items", "keys"],
)
def test_a_body_of_many_faults_is_refused_at_its_first(changes, complaints):
    """Listing them all would hold up the event loop. A union complains once for each type."""
    with pytest.raises(ValidationError) as refused:
        CompletionBody.model_validate(KIND | changes)
    assert refused.value.error_count() == complaints


def test_fields_count_once_for_each_prompt(server):
    body = {"model": "pair", "prompt": ["plum"] * 30, "fields": {"text": "fox " * 200}}
    error_of(server.http.post("/v1/completions", json=body), 413)


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer s3cre", "Basic s3cret"])
def test_all_but_health_needs_the_key(server, authorization):
    with httpx.Client(base_url=server.url, headers={"Authorization": authorization}) as http:
        assert http.get("/health").json() == {"status": "ok"}
        for path in ("/v1/models", "/metrics", "/openapi.json", "/health/x"):
            assert error_of(http.get(path), 401)["code"] == "invalid_api_key"
        error_of(http.post("/v1/completions", json=KIND), 401)


def test_it_listens_on_loopback_by_default(server):
    assert server.url.startswith("http://127.0.0.1:")


def test_a_command_that_cannot_work_says_why(archives, tuned, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "Give an ARCHIVE": [f"--prompt-dir={tmp_path}"],
            "is no folder": [f"--prompt-dir={tmp_path}/none"],
            "API key is empty": [archives[0], "--api-key="],
            "--host is empty": [archives[0], "--host="],
            "--max-queue should be at least 0": [archives[0], "--max-queue=-1"],
            "one replica": [archives[0], "trainer.devices=2", "model.data_parallel_size=2"],
            "Cannot listen": [archives[0], f"--port={taken.getsockname()[1]}"],
            "has other tokens": [archives[0], tuned("t5")],
            "have the task 'kind'": [archives[0], archives[0]],
        }
        for words, arguments in cases.items():
            port = [] if words == "Cannot listen" else ["--port=0"]
            assert exit_status("serve", *port, *arguments) == 2
            assert words in capsys.readouterr().err
