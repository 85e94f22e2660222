import sys

import pytest

from tests.support.processes import PTUNE, exit_status, run
from tests.support.runs import make_config, read_metrics, write_config
from tests.support.terminal import use_terminal


def test_overrides_stand_anywhere_and_backbone_replaces_the_path(tiny, tmp_path):
    config = make_config(tmp_path, "/moved")
    path = write_config(tmp_path, config)
    arguments = ["trainer.max_steps=2", "--config", path, "model.global_batch_size=3"]
    assert exit_status("train", *arguments, "--backbone", tiny("gpt2")) == 0
    assert read_metrics(config, "consumed_samples") == [3, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "--config"),
        (["train", "--config", "gone.yaml"], "gone.yaml: no such file"),
        (["train", "--config", "x", "--fast"], "unrecognized arguments: --fast"),
        (["tune"], "invalid choice"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, arguments, message):
    assert exit_status(*arguments) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert message in line
    assert output.out == ""


def test_escape_codes_in_a_message_cannot_drive_the_terminal(capsys):
    exit_status("train", "--config", "\x1b[2J.yaml")
    assert capsys.readouterr().err.startswith(r"error: \x1b[2J.yaml")


def test_a_config_error_needs_no_torch(tmp_path):
    path = write_config(tmp_path, {"modle": {}})
    result = run([sys.executable, "-X", "importtime", *PTUNE[1:], "train", "--config", path])
    assert "Did you mean 'model'" in result.stderr
    assert " torch\n" not in result.stderr


def test_a_terminal_gets_a_progress_bar(tiny, tmp_path, monkeypatch):
    path = write_config(tmp_path, make_config(tmp_path, tiny("gpt2")))
    terminal = use_terminal(monkeypatch)
    assert exit_status("train", "--config", path) == 0
    for part in ("━━━", "3/3", "loss", "tokens/s", "left", "prompts.ptune"):
        assert part in terminal.getvalue()


def test_a_layout_that_cannot_work_gets_a_whole_command(tiny, tmp_path, capsys, monkeypatch):
    path = write_config(tmp_path, make_config(tmp_path, tiny("gpt2")))
    arguments = ["train", "--config", path, "model.tensor_model_parallel_size=2"]
    monkeypatch.setattr(sys, "argv", ["ptune", *arguments])
    assert exit_status(*arguments) == 2
    assert f"\n  ptune {' '.join(arguments)} trainer.devices=2\n" in capsys.readouterr().err
