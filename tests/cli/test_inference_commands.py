import io
import json

import pytest

from megatron_ptune import load, train
from tests.support.processes import exit_status
from tests.support.runs import make_config, read_metrics, records, write_config, write_rows

ROWS = records(3)


def lines_of(results):
    return [" ".join(result.text.splitlines()) for result in results]


def test_generate_takes_text_rows_and_standard_input(tuned, capsys, monkeypatch):
    archive = tuned("flan-t5")
    expected = [r.tokens for r in load(archive).generate(ROWS, tokens_to_generate=3)]
    inputs = [ROWS[0]["text"], json.dumps(ROWS[1]), ROWS[2]["text"]]
    options = ["--task", "kind", "--json", "inference.tokens_to_generate=3"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n".join(inputs) + "\n"))
    for given in (inputs, []):
        assert exit_status("generate", archive, *options, *given) == 0
        assert [json.loads(x)["tokens"] for x in capsys.readouterr().out.splitlines()] == expected


def test_a_blank_line_in_gives_a_blank_line_out(tuned, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n"))
    assert exit_status("generate", tuned("gpt2"), "--task", "kind", "--json") == 0
    assert [bool(line) for line in capsys.readouterr().out.splitlines()] == [True, False, True]


def test_generate_on_a_bare_backbone(tiny, capsys):
    assert exit_status("generate", "--backbone", tiny("t5"), "x=1", "--", "-y") == 0
    expected = load(backbone=tiny("t5")).generate(["x=1", "-y"])
    assert capsys.readouterr().out.splitlines() == lines_of(expected)


def test_evaluate_prints_one_object_and_a_config_gives_the_untuned_baseline(tiny, tmp_path, capsys):
    config = make_config(tmp_path, tiny("gpt2"), {"model.virtual_prompt_style": "no-prompts"})
    train(config)
    del config["model"]["virtual_prompt_style"]
    path = write_config(tmp_path, config)
    assert exit_status("evaluate", "--config", path, tmp_path / "valid.jsonl") == 0
    report = json.loads(capsys.readouterr().out)
    assert [report["loss"]] == pytest.approx(read_metrics(config, "val_loss"), rel=1e-5)
    assert report["tasks"]["kind"]["rows"] == report["rows"] == 5


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_predict_takes_nemos_inference_keys(tuned, tiny, tmp_path, capsys, name):
    data, output = write_rows(tmp_path / "in.jsonl", ROWS), tmp_path / "out.txt"
    options = {"greedy": True, "repetition_penalty": 1.2, "tokens_to_generate": 4}
    family_keys = {
        "gpt2": {
            "gpt_model_file": str(tiny(name)),
            "data_paths": [data],
            "max_seq_length": 8192,
            "num_workers": 8,
            "inference": options | {"add_BOS": False, "all_probs": False, "batch_size": 1},
        },
        "flan-t5": {
            "language_model_path": str(tiny(name)),
            "pipeline_model_parallel_split_rank": -1,
            "data": {"test_ds": [data], "num_workers": 1, "global_batch_size": 2},
            "inference": options,
        },
    }[name]
    config = family_keys | {
        "trainer": {"devices": 1, "num_nodes": 1, "logger": False, "precision": 32},
        "tensor_model_parallel_size": -1,
        "virtual_prompt_model_file": str(tuned(name)),
        "pred_file_path": "???",
    }
    path = write_config(tmp_path, config)
    assert exit_status("predict", "--config", path, f"pred_file_path={output}") == 0
    assert "num_workers" in capsys.readouterr().err
    expected = lines_of(load(tuned(name)).generate(ROWS, **options))
    assert output.read_bytes().decode().split("\n") == [*expected, ""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict {archive} data.jsonl", "--output"),
        ("predict {archive} data.jsonl --output {archive}", "would replace an input"),
        ("predict {archive.parent} data.jsonl --output {archive}", "would replace an input"),
        ("evaluate {archive}", "ARCHIVE DATA"),
        ("evaluate {archive} x model.tensor_model_parallel_size=2", "trainer.devices=2"),
        ("generate {archive} model.language_model_path=null a", "path: is required"),
        ("generate gone.ptune hello", "gone.ptune: no such file"),
        ("generate {archive} --backbone {other} --task kind hello", "has other weights"),
    ],
)
def test_a_mistake_has_status_2(tuned, tiny, capsys, arguments, message):
    assert exit_status(*arguments.format(archive=tuned("gpt2"), other=tiny("qwen2")).split()) == 2
    assert message in capsys.readouterr().err
