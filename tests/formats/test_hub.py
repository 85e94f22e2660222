"""`ptune push` and `hf://` names, through the hub's real clients and a mock of it."""

import json
import os

import pytest
import yaml

from megatron_ptune import load, train
from tests.support.mock_hub import Repository, mock_hub
from tests.support.processes import PTUNE, run
from tests.support.runs import KIND_TASK, make_config, records, write_rows


@pytest.fixture
def hub(tmp_path):
    with mock_hub() as server:
        own = {key: x for key, x in os.environ.items() if not key.startswith("HF_")}
        own |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_x"}
        own |= {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }

        def ptune(*arguments, status=0):
            result = run([*PTUNE, *map(str, arguments)], env=own)
            assert result.returncode == status, result.stderr
            return result.stderr if status else result.stdout

        server.ptune = ptune
        yield server


def test_a_pushed_archive_is_private_has_no_rows_and_loads_by_name(tiny, tmp_path, hub):
    changes = {"model.data.test_ds": [write_rows(tmp_path / "secret.jsonl", records(4))]}
    archive = train(make_config(tmp_path, tiny("gpt2"), changes, [KIND_TASK | {"choices": "auto"}]))
    name = hub.ptune("push", archive.parent, "me/kinds").strip()
    repository = hub.repositories["me/kinds"]
    sha, files = repository.at("main")
    assert (name, repository.private) == (f"hf://me/kinds@{sha}", True)
    card = files["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1]) == {"library_name": "megatron-ptune"}
    test = json.loads((archive.parent / "test.json").read_text())
    for part in (
        KIND_TASK["prompt_template"],
        "On 4 test rows",
        f"{test['loss']:.4g}",
        "hf://me/kinds",
    ):
        assert part in card
    for private in (str(tmp_path), str(tiny("gpt2").parent), *(row["text"] for row in records(16))):
        assert not any(private.encode() in content for content in files.values())

    (expected,) = load(archive).generate("plum")
    answer = json.loads(hub.ptune("generate", name, "plum", "--json", "--backbone", tiny("gpt2")))
    assert answer["probabilities"] == pytest.approx(expected.probabilities, rel=1e-4)
    assert "kind" in hub.ptune("prompts", "list", "hf://me/kinds")
    check = ["check", "--from", "hf://me/kinds", "--backbone", tiny("gpt2")]
    check += ["--data", tmp_path / "train.jsonl"]
    assert "model.data.held_out_ds" in hub.ptune(*check, status=2)  # a pushed archive names no file
    scored = f"model.data.held_out_ds=[{tmp_path}/valid.jsonl,{tmp_path}/secret.jsonl]"
    assert "Task kind" in hub.ptune(*check, scored)
    assert "hf://me/none" in hub.ptune("prompts", "list", "hf://me/none", status=2)


def test_nothing_becomes_public_unless_that_is_asked(tuned, hub):
    hub.repositories["me/open"] = Repository(private=False)
    assert "is public. Add --public" in hub.ptune("push", tuned("gpt2"), "me/open", status=2)
    assert not hub.repositories["me/open"].commits
    hub.ptune("push", tuned("gpt2"), "me/new", "--public")
    assert not hub.repositories["me/new"].private


@pytest.mark.nightly
def test_a_data_set_is_trained_on_and_scored_by_name(tiny, tmp_path, hub):
    def lines(count):
        return "".join(
            json.dumps({"text": x["text"], "label": x["label"]}) + "\n" for x in records(count)
        ).encode()

    hub.repositories["datasets/me/tickets"] = repository = Repository(private=False)
    repository.commit({"train.jsonl": lines(20), "test.jsonl": lines(7)})
    name, output = "hf://datasets/me/tickets", tmp_path / "run"
    hub.ptune(
        "train",
        "--backbone",
        tiny("gpt2"),
        "--data",
        name,
        "--output",
        output,
        "trainer.max_steps=1",
    )
    data = yaml.safe_load((output / "task.yaml").read_text())["model"]["data"]
    assert (data["train_ds"], data["test_ds"]) == ([f"{name}#train"], [f"{name}#test"])
    assert (
        json.loads(hub.ptune("evaluate", output, f"{name}#test"))["tasks"]["tickets"]["rows"] == 7
    )
    assert "has the splits train, test" in hub.ptune("evaluate", output, name, status=2)
