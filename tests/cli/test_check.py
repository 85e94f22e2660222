import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.processes import PTUNE, exit_status, ptune, run
from tests.support.runs import KIND_TASK, make_config, records, write_config, write_rows


def check(capsys, tmp_path, config, *arguments):
    assert exit_status("check", "--config", write_config(tmp_path, config), *arguments) == 0
    return capsys.readouterr().out


def test_it_shows_the_rows_the_counts_and_the_layout(tiny, tmp_path, capsys):
    task = KIND_TASK | {"truncate_field": "text"}
    config = make_config(tmp_path, tiny("gpt2"), tasks=[task])
    write_rows(tmp_path / "train.jsonl", [*records(12), {"text": "plum " * 200, "label": "fruit"}])
    shown = check(capsys, tmp_path, config, "model.pipeline_model_parallel_size=2")
    assert "[4 virtual]Text: I saw the apple today. Kind:« fruit<|endoftext|>»" in shown
    bars = re.findall(r"^ +(\d+)-(\d+) +(\d+)", shown, re.M)
    assert (sum(int(count) for *_, count in bars), bars[-1][1:]) == (13, ("96", "1"))
    fruit = 1 + sum(row["label"] == "fruit" for row in records(12))
    assert re.search(rf"3 different answers:\n(.*\n)* +{fruit}  fruit\n", shown)
    assert "Training: 1 row truncated; 0.00% of tokens unknown" in shown
    assert re.search(
        r"Validation: .* 1 row also in training \(first: .*valid.jsonl, line 1\)", shown
    )
    assert "TP×PP×DP = 1×2×1, 2 ranks" in shown
    assert len(re.findall(r"MB of weights \+ \d+ MB of activations", shown)) == 2
    assert shown.endswith("its files are all local\n")
    assert not (tmp_path / "run").exists()


def test_it_shows_both_halves_of_t5_and_its_unknown_tokens(tiny, tmp_path, capsys):
    config = make_config(tmp_path, tiny("t5"))
    write_rows(tmp_path / "train.jsonl", [{"text": "数", "label": "tool"}])
    shown = check(capsys, tmp_path, config)
    assert "encoder: [4 virtual]Text: <unk> Kind:</s>\n    decoder: <pad>« tool</s>»" in shown
    assert float(re.search(r"Training: .* ([\d.]+)% of tokens unknown", shown)[1]) > 4


def test_text_is_shown_as_typed_and_cannot_drive_the_terminal(tiny, tmp_path, capsys):
    config = make_config(tmp_path, tiny("gpt2"))
    write_rows(tmp_path / "train.jsonl", [{"text": "[/b]\x1b[2J\r\u202e", "label": "[red]\x9b"}])
    shown = check(capsys, tmp_path, config)
    assert r"Text: [/b]\x1b[2J\r\u202e Kind:« [red]\x9b" in shown
    assert not set(shown) & set("\x1b\r\x9b\u202e")


def test_it_needs_neither_torch_nor_readable_weights(tiny, tmp_path):
    backbone = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    (backbone / "model.safetensors").write_text("not weights")
    path = write_config(tmp_path, make_config(tmp_path, backbone))
    script = "import sys; sys.modules['torch'] = None; from megatron_ptune.cli import main; main()"
    result = run([sys.executable, "-c", script, "check", "--config", path])
    assert result.returncode == 0, result.stderr


def test_a_missing_shard_is_named(tiny, tmp_path, capsys):
    backbone = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    (backbone / "model.safetensors").rename(backbone / "one")
    (backbone / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "one", "b": "two"}}'
    )
    path = write_config(tmp_path, make_config(tmp_path, backbone))
    ptune("check", "--config", path)
    assert "training needs two, which it lacks" in capsys.readouterr().out


@pytest.mark.parametrize("files", [[], ["model.safetensors"]], ids=["none", "empty"])
def test_a_config_json_alone_gives_the_same_plan(tiny, tmp_path, capsys, files):
    backbone = tmp_path / "model"
    backbone.mkdir()
    shutil.copy(tiny("gpt2") / "config.json", backbone)
    for name in files:
        (backbone / name).touch()
    path = write_config(tmp_path, make_config(tmp_path, tiny("gpt2")))
    ptune("check", "--config", path)
    whole = capsys.readouterr().out
    ptune("check", "--config", path, "--backbone", backbone, f"model.tokenizer={tiny('gpt2')}")
    plan, _, last = capsys.readouterr().out.partition("Backbone: ")
    assert (
        plan.partition("Run: ")[2] == whole.partition("Backbone: ")[0].partition("Run: ")[2] != ""
    )
    assert "training needs model.safetensors" in last


def test_an_ascii_terminal_gets_escapes_and_no_crash(tiny, tmp_path):
    path = write_config(tmp_path, make_config(tmp_path, tiny("gpt2")))
    result = run(
        [*PTUNE, "check", "--config", path], env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert result.returncode == 0, result.stderr
    assert r"Kind:\xab fruit" in result.stdout


def test_it_takes_the_flags_of_a_run_without_a_config(tiny, tmp_path, capsys, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    for name, rows in (("a.csv", 10), ("b.csv", 5)):
        lines = (f"{name} {n},{'xyz'[n % 3]},no,{'ab'[n % 2]}\n" for n in range(rows))
        Path(name).write_text('"Customer\nmessage",day,note,kind\n' + "".join(lines))
    flags = ["--data", "a.csv", "--data", "b.csv", "--target", "kind"]
    ptune("check", "--backbone", tiny("gpt2"), *flags, "--inputs", "customer_message,day")
    shown = capsys.readouterr().out
    assert "chosen for 15 rows" in shown
    assert "Customer message: {Customer message}\\nDay: {day}\\nKind: {kind}" in shown
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "b.csv"]
