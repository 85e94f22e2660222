"""The tools that people point at such a server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import records, write_rows
from tests.support.servers import KEY, serving
from tests.support.suites import nightly

KINDS = ["fruit", "animal", "tool"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def run_tool(name, *arguments):
        command = [Path(sys.executable).with_name(name), *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return run_tool


def test_lm_eval_finds_what_it_finds_with_transformers(server, backbone, run, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", records(6))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "{{text}}",
        "doc_to_target": "label",
    }
    writing = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": KINDS},
        "write": {"output_type": "generate_until"} | writing,
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    def responses(model, settings):
        arguments = ["--model", model, "--model_args", settings, "--device=cpu", "--log_samples"]
        arguments += ["--tasks=choose,write", "--include_path=.", f"--output_path={model}"]
        run("lm_eval", *arguments)
        files = sorted((tmp_path / model).rglob("samples_*"))
        chosen, written = (
            [json.loads(line)["filtered_resps"] for line in x.read_text().splitlines()]
            for x in files
        )
        return [float(score) for row in chosen for score, _ in row], written

    address = f"base_url={server.url}/v1/completions,tokenizer={backbone},max_length=96"
    scores, texts = responses("local-completions", f"model=tiny-chat,{address}")
    expected_scores, expected_texts = responses("hf", f"pretrained={backbone}")
    assert len(scores) == 6 * len(KINDS)
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert texts == expected_texts


@pytest.mark.parametrize(
    ("model", "route"), [("chat", "/v1/chat/completions"), *nightly(("deep", "/v1/completions"))]
)
def test_guidellm_gets_the_lengths_that_it_asks_for(server, backbone, run, tmp_path, model, route):
    backend = f"target={server.url},model={model},api_key={KEY},request_format={route}"
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,{backend}",
        f"--tokenizer=kind=huggingface_auto,model={backbone}",
        "--data=kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=10",
        "--output=kind=json,path=report.json",
        "--disable-console-interactive",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [x["output_tokens"] for x in benchmark["requests"]["successful"]] == [8] * 10


@pytest.fixture
def usual_server(archives):
    # schemathesis does not take a 413 for a refusal of its longest lists.
    with serving(*archives, "--max-body-bytes=20000000") as server:
        yield server


def test_schemathesis_finds_no_reply_that_breaks_the_spec(usual_server, run, tmp_path):
    """It is given the models' names and asked for a prompt, or nearly all would be refused."""
    server = usual_server
    spec = server.http.get("/openapi.json").json()
    for name in ("CompletionBody", "ChatBody", "ResponsesBody", "EmbeddingBody"):
        spec["components"]["schemas"][name]["properties"]["model"]["enum"] = sorted(server.models())
    spec["components"]["schemas"]["CompletionBody"]["required"].append("prompt")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    run(
        "schemathesis",
        "run",
        "spec.json",
        f"--url={server.url}",
        f"--header=Authorization: Bearer {KEY}",
        # No schema can say that an input is too long, or a parameter is not for its task.
        "--exclude-checks=positive_data_acceptance",
        "--max-examples=150",
        "--seed=0",
        "--generation-database=none",
    )
    assert server.metric("generation_tokens_total") > 0
