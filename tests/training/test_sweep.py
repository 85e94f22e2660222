"""`ptune sweep`, beside the same runs alone."""

import json
import os
import signal
from unittest.mock import patch

import numpy as np
import pytest

from megatron_ptune import PtuneError, RunInterruptedError, UserError, load, sweep, train
from megatron_ptune.config.yaml_io import listed_values
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.training import run_setup
from megatron_ptune.training.sweep import rounds
from tests.support.processes import ptune
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    KIND_TASK,
    LORA,
    READING_TASKS,
    TPMLP,
    contents,
    make_config,
    read_metrics,
    records,
    results,
    run_folder,
    write_config,
    write_rows,
)

EIGHT_STEPS = {"trainer.max_steps": 8, "trainer.val_check_interval": 3}
ADAMW = {"model.optim.name": "adamw"}
RATES = {"model.optim.lr": [0.001, 0.004, 0.016, 0.03]}


def record_of(config):
    return json.loads((run_folder(config) / "sweep.json").read_text())["candidates"]


@pytest.mark.parametrize(
    ("backbone", "method", "tasks", "vary"),
    [
        ("gpt2", LORA, DEEP_TASKS, RATES),
        ("gpt2", TPMLP, [KIND_TASK], {"model.seed": [1, 2], "model.global_batch_size": [2, 5]}),
        ("flan-t5", DEEP | ADAMW, [KIND_TASK], {"trainer.gradient_clip_val": [0, 0.001, 1]}),
        (
            "bert",
            LORA,
            READING_TASKS,
            {"model.lora.rank": [2, 4], "model.optim.weight_decay": [0, 9]},
        ),
    ],
    ids=["rates", "seeds-and-batches", "clipping", "ranks"],
)
def test_each_candidate_equals_its_run_alone(tiny, tmp_path, backbone, method, tasks, vary):
    config = make_config(tmp_path, tiny(backbone), EIGHT_STEPS | method, tasks)
    with patch.object(run_setup, "load_for_training", wraps=run_setup.load_for_training) as loads:
        archive = sweep(config, vary=vary)
    assert loads.call_count == 1
    candidates = record_of(config)
    assert len(candidates) == np.prod(list(map(len, vary.values())))
    for number, candidate in enumerate(candidates):
        alone = make_config(tmp_path / str(number), tiny(backbone), EIGHT_STEPS | method, tasks)
        expected = read_archive(train(alone, candidate["overrides"]))
        losses = [loss for _, loss in candidate["losses"]] or read_metrics(config, "train_loss")
        assert len(losses) in ((2, 4) if candidate["is_out"] else (8,))
        assert losses == pytest.approx(read_metrics(alone, "train_loss")[: len(losses)], rel=1e-4)
        if not candidate["is_out"]:
            assert read_metrics(config, "val_loss") == pytest.approx(
                read_metrics(alone, "val_loss"), rel=1e-4
            )
            assert (
                read_archive(archive).provenance["model"]["optim"]
                == expected.provenance["model"]["optim"]
            )


def test_eight_candidates_share_passes_and_take_the_steps_of_under_three_runs(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), EIGHT_STEPS | LORA)
    with patch.object(rounds, "measure_together", wraps=rounds.measure_together) as passes:
        sweep(config, [f"model.optim.lr={','.join(str(0.001 * n) for n in range(1, 9))}"])
    assert [len(call.args[0]) for call in passes.call_args_list] == [8, 4, 2, 2]
    for round_, kept in enumerate([4, 2, 1]):
        running = [x for x in record_of(config) if len(x["scores"]) > round_]
        running.sort(key=lambda x: x["scores"][round_][1])
        assert all(len(x["scores"]) > round_ + 1 or not x["is_out"] for x in running[:kept])


def test_the_output_is_an_ordinary_run_with_a_chart_of_the_rates_around_the_default(tiny, tmp_path):
    data, output = write_rows(tmp_path / "rows.jsonl", records(30)), tmp_path / "run"
    flags = ["--backbone", tiny("gpt2"), "--data", data, "--target=label", "--inputs=text"]
    ptune("sweep", *flags, "--output", output, "trainer.max_steps=8")
    candidates = json.loads((output / "sweep.json").read_text())["candidates"]
    rates = [float(x["overrides"][0].partition("=")[2]) for x in candidates]
    assert rates == [0.003 * x for x in (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)]
    chart = (output / "report.html").read_text().partition("The sweep")[2].partition("</svg>")[0]
    assert chart.count("<polyline") == 6
    assert not any((output / name).exists() for name in ("candidates", "task.yaml"))
    with pytest.raises(UserError, match=r"max_steps follows from model\.global_batch_size"):
        sweep(
            None,
            ["model.global_batch_size=2,4"],
            backbone=tiny("gpt2"),
            data=data,
            target="label",
            inputs=["text"],
            output=output,
        )
    assert load(output).tasks == ["kind"]
    ptune("train", "--config", output / "config.yaml", "trainer.max_steps=9")
    assert json.loads((output / "status.json").read_text())["step"] == 9


def test_a_candidate_that_diverges_harms_no_other(tiny, tmp_path, caplog):
    changes = {
        "trainer.max_steps": 16,
        "trainer.max_skipped_steps": 2,
        "model.optim.weight_decay": 1,
    } | LORA
    config, alone = (make_config(tmp_path / x, tiny("gpt2"), changes) for x in "ab")
    sweep(config, ["model.optim.lr=1e6,0.003"])
    train(alone, ["model.optim.lr=0.003"])
    assert "model.optim.lr=1e6 is out" in caplog.text
    assert read_metrics(config, "train_loss") == pytest.approx(
        read_metrics(alone, "train_loss"), rel=1e-4
    )
    with pytest.raises(PtuneError, match="Every candidate has diverged"):
        sweep(config, ["model.optim.lr=1e6,9e5"], restart=True)


@pytest.mark.parametrize("last_pass", [1, 3])
def test_a_stopped_sweep_resumes_to_the_bit(tiny, tmp_path, last_pass):
    broken, unbroken = (make_config(tmp_path / x, tiny("gpt2"), EIGHT_STEPS | DEEP) for x in "ab")
    measure, calls = rounds.measure_together, []

    def signalled(*arguments):
        calls.append(1)
        if len(calls) == last_pass:
            os.kill(os.getpid(), signal.SIGUSR1)
        return measure(*arguments)

    with patch.object(rounds, "measure_together", signalled), pytest.raises(RunInterruptedError):
        sweep(broken, vary=RATES)
    before = contents(run_folder(broken))
    with pytest.raises(UserError, match="holds a sweep of other values"):
        sweep(broken, ["model.optim.lr=1,2"])
    with pytest.raises(UserError, match=r"model\.seed was 1234"):
        sweep(broken, ["model.seed=1"], vary=RATES)
    assert contents(run_folder(broken)) == before
    for config in (broken, unbroken, broken):
        sweep(config, vary=RATES)
    assert (results(broken), record_of(broken)) == (results(unbroken), record_of(unbroken))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.precision=32,bf16"], "share one loaded backbone"),
        (["exp_manager.report_rows=1,2"], "share exp_manager.report_rows"),
        (["model.seed=1,1"], "each only once"),
        (["model.seed=1,2", "model.seed=3,4"], "varied twice"),
        (["model.optim.lr=0.1,fast"], "model.optim.lr"),
        ([f"model.seed={','.join(map(str, range(65)))}"], "65 candidates"),
        (["model.data.validation_ds=[]"], "on validation rows"),
        (
            [
                "model.data.validation_ds=[]",
                "model.data.validation_share=0.3",
                "model.split_seed=1,2",
            ],
            "different validation rows",
        ),
    ],
)
def test_what_cannot_be_swept_is_refused(tiny, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        sweep(make_config(tmp_path, tiny("gpt2")), overrides)


def test_an_ordinary_run_is_kept_unless_it_is_set_aside(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"))
    archive = train(config).read_bytes()
    with pytest.raises(UserError, match="holds a run that is no sweep"):
        sweep(config, ["model.seed=1,2"])
    ptune("sweep", "--config", write_config(tmp_path, config), "model.seed=1,2", "--restart")
    assert (run_folder(config) / "previous/1/prompts.ptune").read_bytes() == archive


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("model.optim.lr=1e-3, 0.1", ["1e-3", "0.1"]),
        ("model.optim.betas=[0.9,0.99],[0.7,0.9]", ["[0.9,0.99]", "[0.7,0.9]"]),
        ("model.data.train_ds=[a,b]", ["[a,b]"]),
        ("name='a,b'", ["'a,b'"]),
        ("model.task_templates.0.system=Be brief, please", ["Be brief, please"]),
    ],
)
def test_only_a_bare_comma_parts_values(override, values):
    assert listed_values(override) == values
