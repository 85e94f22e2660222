import json

import pytest

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.runs import (
    ECHO_TASK,
    KEEP,
    KIND_TASK,
    TPMLP,
    make_config,
    numbers_in,
    read_metrics,
    records,
    run_folder,
    write_rows,
)


def test_a_report_is_overall_by_task_and_by_file(tuned, tmp_path):
    model = load(tuned("gpt2"), ["model.task_templates.0.choices=[fruit, animal, tool]"])
    rows = records(8, ["kind", "echo"]) + records(1)
    files = [write_rows(tmp_path / "a.jsonl", rows[:3]), write_rows(tmp_path / "b.jsonl", rows[3:])]
    report = model.evaluate(files)
    right = [r.text == row["label"] for r, row in zip(model.generate(rows), rows, strict=True)]
    assert 0 < sum(right) < 5
    assert (report["rows"], report["accuracy"]) == (9, pytest.approx(sum(right) / 9))
    assert (report["tasks"]["kind"]["rows"], report["tasks"]["kind"]["accuracy"]) == (
        5,
        sum(right) / 5,
    )
    alone = model.evaluate(files[1])
    assert report["files"][files[1]] == pytest.approx(alone["files"][files[1]], rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_a_reloaded_archive_or_checkpoint_scores_as_the_live_model_did(tiny, tmp_path, name):
    tasks = [KIND_TASK | {"choices": "auto"}, ECHO_TASK | {"validation_metric": "rouge"}]
    data = str(tmp_path / "valid.jsonl")
    changes = TPMLP | {
        "trainer.val_check_interval": 1,
        "model.validation_metric": "token_f1",
        "model.data.test_ds": data,
        KEEP: {"save_top_k": -1, "monitor": "val_rouge"},
    }
    config = make_config(tmp_path, tiny(name), changes, tasks)
    archive = train(config)
    assert read_archive(archive).tasks["kind"].spec.choices == ("fruit", "tool")

    tested, reloaded = (
        json.loads((run_folder(config) / "test.json").read_text()),
        load(archive).evaluate(data),
    )
    for task in ("kind", "echo"):
        ours, expected = (numbers_in(x["tasks"][task]) for x in (reloaded, tested))
        assert ours == pytest.approx(expected, rel=1e-5)

    live = read_metrics(config, "tasks")[1]
    saved = load(run_folder(config) / "checkpoints" / "step_2").evaluate(data)["tasks"]
    for task, key in (
        ("kind", "token_f1"),
        ("kind", "accuracy"),
        ("echo", "rouge_L"),
        ("echo", "loss"),
    ):
        assert saved[task][key] == pytest.approx(live[task][f"val_{key}"], rel=1e-5)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (
            {"choices": ["fruit", "tool"]},
            {},
            r"line \d: the answer 'animal' is not among the choices",
        ),
        (
            {"choices": ["fruit", "tool", "animal", "é" * 60]},
            {},
            r"valid.jsonl, line 1: is \d+ tokens",
        ),
        ({}, {f"{KEEP}.monitor": "val_bleu"}, "validation_metric: bleu"),
        ({}, {"model.data.test_ds": "gone.jsonl"}, "gone.jsonl: no such file"),
    ],
)
def test_what_would_fail_at_the_end_fails_at_the_start(tiny, tmp_path, task, changes, message):
    config = make_config(tmp_path, tiny("gpt2"), changes, [KIND_TASK | task])
    with pytest.raises(UserError, match=message):
        train(config)
    assert not (run_folder(config) / "metrics.jsonl").exists()
