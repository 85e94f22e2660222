"""Runs that earlier releases left unfinished go on as they did then.

Those that several ranks wrote go on in one process. No test here holds a default: a new run is
given every setting that the release chose.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from megatron_ptune import UserError, train
from tests.release.internals import read_arrays
from tests.release.pinned import (
    TOLERANCE,
    WRITTEN_IN,
    assert_alike,
    assert_arrays_alike,
    cases_with,
    pinned,
    skip_if_unsupported,
)
from tests.release.questions import read_lines, read_run
from tests.support.runs import write_rows

ONE_PROCESS = [
    "trainer.devices=1",
    "model.tensor_model_parallel_size=1",
    "model.pipeline_model_parallel_size=1",
]
# The document's questions were edited, and a new run would write its own.
NEW_RUNS = [name for name in cases_with("config") if name != "distilled-document"]
COARSE_TOLERANCE = 1e-2  # float16 and 8-bit integers have few digits, and CPUs differ in the last


def from_here(text):
    return text.replace(WRITTEN_IN, ".")


def copy_unfinished(case, folder):
    skip_if_unsupported(case)
    shutil.copytree(Path(case["checkpoint"]).parents[1], folder)
    if case["resolved"]["model"]["speech_encoder"].startswith(WRITTEN_IN):
        for checkpoint in (folder / "checkpoints").iterdir():
            move_speech_encoder(checkpoint)


def move_speech_encoder(checkpoint):
    """The release takes an encoder in another folder for another encoder, and would not resume."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    place = Path(config["model"]["speech_encoder"]).relative_to(WRITTEN_IN)
    config["model"]["speech_encoder"] = str(place.absolute())
    content = json.dumps(config).encode()
    manifest = json.loads((checkpoint / "manifest.json").read_bytes())
    manifest["sha256"]["config.json"] = hashlib.sha256(content).hexdigest()
    (checkpoint / "config.json").write_bytes(content)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def assert_ends_as_then(folder, case):
    trainer, model = case["resolved"]["trainer"], case["resolved"]["model"]
    is_coarse = trainer["precision"] == "16" or model.get("integer_products")
    tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
    assert_alike(read_run(folder), case["run"], tolerance)
    assert_arrays_alike(read_arrays(folder), read_arrays(case["archive"]), tolerance)


def assert_resumes(folder, case, **arguments):
    earlier = read_lines(folder / "metrics.jsonl")
    train(output=folder, **arguments)
    # These lines have their timings, so a run that began again would not have them.
    assert read_lines(folder / "metrics.jsonl")[: len(earlier)] == earlier
    assert_ends_as_then(folder, case)


@pytest.mark.parametrize("name", cases_with("checkpoint"))
def test_an_unfinished_run_goes_on_to_the_same_losses_and_prompts(name, tmp_path):
    case, folder = pinned(name), tmp_path / "run"
    copy_unfinished(case, folder)
    assert_resumes(folder, case, **case.get("call") or {"config": case["config"]})


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(
            (x, "config.yaml")
            for x in ("shallow-defaults", "tpmlp-tp2", "chat", "bert", "restored")
        ),
        ("conversation-tools", "config.yaml"),
        ("distilled-document", "config.yaml"),
        ("no-config", "task.yaml"),
    ],
)
def test_a_run_also_goes_on_from_the_config_that_it_wrote(name, file, tmp_path):
    case, folder, config = pinned(name), tmp_path / "run", tmp_path / "moved.yaml"
    copy_unfinished(case, folder)
    config.write_text(from_here((folder / file).read_text(encoding="utf-8")), encoding="utf-8")
    assert_resumes(folder, case, config=config, overrides=ONE_PROCESS)


def test_a_run_finds_its_own_questions_among_those_of_another_document(tmp_path):
    case, folder = pinned("distilled-document"), tmp_path / "run"
    copy_unfinished(case, folder)
    other = [{"text": "Why?", "teacher_prompt": "Another document."}]
    write_rows(folder / "questions-0123abcd.jsonl", other)
    assert_resumes(folder, case, config=case["config"])


@pytest.mark.parametrize("name", NEW_RUNS)
def test_a_new_run_with_the_same_settings_has_the_same_losses_and_prompts(name, tmp_path):
    case, folder = pinned(name), tmp_path / "run"
    skip_if_unsupported(case)
    config = json.loads(from_here(json.dumps(case["resolved"])))
    config["model"]["data"].setdefault("tokenization_version", 1)  # the first had no other
    config["model"]["optim"]["per_task"] = False  # nor had either of them
    if name == "mlp-fused-adam":  # it still resumes, but as the changelog says it cannot start
        with pytest.raises(UserError, match="cannot affect the answers of 1 row"):
            train(config, output=folder)
        return
    train(config, output=folder)
    assert_ends_as_then(folder, case)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.quantization=int8", "quantization was None and is now 'int8'"),
        ("model.task_templates.0.visible_beyond_window=true", "window was False and is now True"),
    ],
)
def test_a_later_setting_cannot_be_turned_on_halfway(tmp_path, override, message):
    case, folder = pinned("shallow-defaults"), tmp_path / "run"
    copy_unfinished(case, folder)
    with pytest.raises(UserError, match=message):
        train(case["config"], [f"exp_manager.explicit_log_dir={folder}", override])
