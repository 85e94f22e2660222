"""Runs that release 0.1.0 left unfinished go on as they did then, and its configs mean the same.

Those that several ranks wrote go on in one process.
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
)
from tests.release.questions import read_config, read_lines, read_run

ONE_PROCESS = [
    "trainer.devices=1",
    "model.tensor_model_parallel_size=1",
    "model.pipeline_model_parallel_size=1",
]
HALF_TOLERANCE = 1e-2  # float16 has three digits, and CPUs differ in the last


def copy_unfinished(case, folder):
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
    is_half = case["resolved"]["trainer"]["precision"] == "16"
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    assert_alike(read_run(folder), case["run"], tolerance)
    assert_arrays_alike(read_arrays(folder), read_arrays(case["archive"]), tolerance)


def assert_resumes(folder, case, config, overrides=()):
    earlier = read_lines(folder / "metrics.jsonl")
    train(config, [f"exp_manager.explicit_log_dir={folder}", *overrides])
    # These lines have their timings, so a run that began again would not have them.
    assert read_lines(folder / "metrics.jsonl")[: len(earlier)] == earlier
    assert_ends_as_then(folder, case)


@pytest.mark.parametrize("name", cases_with("checkpoint"))
def test_an_unfinished_run_goes_on_to_the_same_losses_and_prompts(name, tmp_path):
    case, folder = pinned(name), tmp_path / "run"
    copy_unfinished(case, folder)
    assert_resumes(folder, case, case["config"])


@pytest.mark.parametrize("name", ["shallow-defaults", "tpmlp-tp2", "chat", "bert", "restored"])
def test_a_run_also_goes_on_from_the_config_that_it_wrote(name, tmp_path):
    case, folder, config = pinned(name), tmp_path / "run", tmp_path / "moved.yaml"
    copy_unfinished(case, folder)
    config.write_bytes((folder / "config.yaml").read_bytes().replace(WRITTEN_IN.encode(), b"."))
    assert_resumes(folder, case, config, ONE_PROCESS)


@pytest.mark.parametrize("name", cases_with("config"))
def test_a_fresh_run_has_the_same_settings_losses_and_prompts(name, tmp_path):
    case, folder = pinned(name), tmp_path / "run"
    # The release split text at markers, and gave a Llama BOS where transformers gives none.
    add_bos = case["resolved"]["model"]["data"]["add_bos"]
    its_tokens = ["model.data.tokenization_version=1", f"model.data.add_bos={add_bos}"]
    train(case["config"], [f"exp_manager.explicit_log_dir={folder}", *its_tokens])
    assert_alike(read_config(folder), case["resolved"], tolerance=0, place="config")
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
