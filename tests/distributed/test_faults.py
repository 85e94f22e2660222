"""Signals, dead ranks, full disks and bad numbers, on two real ranks."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from megatron_ptune import PtuneError, UserError, train
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.formats.storage.checkpoint import read_checkpoint
from tests.support.devices import GPUS, on_device
from tests.support.processes import PTUNE, kill_all, run, started, started_ranks, torchrun
from tests.support.runs import (
    KEEP,
    TPMLP,
    make_config,
    make_plan,
    read_metrics,
    read_status,
    records,
    results,
    run_folder,
    saved_steps,
    write_config,
    write_rows,
)
from tests.support.suites import nightly_except

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ENDLESS = (
    TPMLP
    | on_device(2)
    | {
        "trainer.max_steps": 10**6,
        "trainer.devices": 2,
        "model.pipeline_model_parallel_size": 2,
        "model.optim.sched": {"name": "constant", "warmup_steps": 2},
        f"{KEEP}.every_n_train_steps": 2,
    }
)


@pytest.fixture
def config(tiny, tmp_path):
    return make_config(tmp_path, tiny("gpt2"), ENDLESS)


@pytest.fixture
def arguments(config, tmp_path):
    return ["train", "--config", write_config(tmp_path, config)]


@contextmanager
def running(command, config):
    """A job that has saved two steps more than before, and its ranks' processes in rank order."""
    wanted = max(saved_steps(config), default=0) + 2
    with started(command, stderr=subprocess.PIPE) as job:
        deadline = time.monotonic() + 120
        while max(saved_steps(config), default=0) < wanted:
            assert job.poll() is None, job.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        ranks = started_ranks(job)
        try:
            yield job, ranks
        finally:
            kill_all(ranks)  # a test may have killed their launcher


def finish(job):
    return job.communicate(timeout=60)[1]


@pytest.mark.timeout(600)  # five starts, one after another
def test_a_run_survives_every_way_of_stopping_it(world, config, arguments, tiny, tmp_path):
    ptune, under_torchrun = [*PTUNE, *arguments], [*torchrun(2), "-m", "megatron_ptune", *arguments]

    def assert_interrupted(cause):
        status = read_status(config)
        assert (status["status"], status["step"]) == ("interrupted", saved_steps(config)[-1])
        assert status["step"] == read_metrics(config, "step")[-1]
        assert cause in status["reason"]

    with running(ptune, config) as (job, ranks):
        with pytest.raises(UserError, match=f"in use by another run .process {ranks[0].pid} "):
            train(config, ["trainer.devices=1", "model.pipeline_model_parallel_size=1"])
        ranks[1].send_signal(signal.SIGUSR1)
        assert finish(job).count("Stopped by SIGUSR1") == 1
        assert job.returncode == 75
    assert_interrupted("SIGUSR1")

    with running(ptune, config) as (job, ranks):
        for process in (job, *ranks):
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in finish(job)
    assert_interrupted("SIGINT")

    with running(under_torchrun, config) as (job, _):
        job.terminate()
        finish(job)
    assert_interrupted("SIGTERM")

    with running(ptune, config) as (job, _):
        job.kill()
        finish(job)
    assert_interrupted("the end of the launcher")

    with running(ptune, config) as (job, ranks):
        ranks[0].kill()
        assert "Rank 0 was ended by SIGKILL" in finish(job)
        assert job.returncode == 1
    assert read_status(config)["status"] == "failed"

    unbroken = make_config(tmp_path / "unbroken", tiny("gpt2"), ENDLESS)
    for settings in (config, unbroken):
        settings["trainer"]["max_steps"] = saved_steps(config)[-1] + 3
    world(2).run(config, unbroken)
    if GPUS:  # whose sums are not repeatable to the bit
        losses = pytest.approx(read_metrics(unbroken, "train_loss"), rel=1e-3)
        assert read_metrics(config, "train_loss") == losses
    else:
        assert results(config) == results(unbroken)


@pytest.mark.nightly
def test_the_time_limit_on_one_ranks_clock_stops_all(config, arguments):
    faulty = [*torchrun(2), "-m", "tests.support.faulty", "an_hour_passes:1"]
    result = run([*faulty, *arguments, "trainer.max_time=00:00:30:00"])
    assert result.stderr.count("Stopped by trainer.max_time after step 5") == 1
    assert (read_status(config)["status"], saved_steps(config)[-1]) == ("interrupted", 5)


@pytest.mark.nightly
def test_a_silent_rank_ends_the_job_after_the_timeout(config, arguments):
    with running([*PTUNE, *arguments, "trainer.timeout=8"], config) as (job, ranks):
        ranks[1].suspend()
        assert "Rank 0 has made no progress for 8 seconds" in finish(job)
        assert not ranks[1].is_running()
    assert "trainer.timeout" in read_status(config)["reason"]


FAULTS = [
    ("killed_in_save", 0, "Rank 1 lost contact"),
    ("error", 1, "ValueError: a fault on purpose"),
    ("full_disk", 0, "step_6 cannot be written: File too large"),
]


@pytest.mark.parametrize(("fault", "rank", "cause"), nightly_except(FAULTS, FAULTS[0]))
def test_a_fault_on_one_rank_ends_all_with_its_cause(config, arguments, capsys, fault, rank, cause):
    result = run([*torchrun(2), "-m", "tests.support.faulty", f"{fault}:{rank}", *arguments])
    assert result.returncode != 0
    assert result.stderr.count("error: ") == result.stderr.count(cause) == 1
    status = read_status(config)
    assert status["status"] == "failed"
    assert cause in status["reason"]
    assert saved_steps(config)[-1] == 4
    for step in saved_steps(config):
        read_checkpoint(run_folder(config) / "checkpoints" / f"step_{step}")

    alone = ["trainer.devices=1", "model.pipeline_model_parallel_size=1"]
    train(config, [*alone, "trainer.max_steps=7"])
    assert "resuming after step 4" in capsys.readouterr().err
    assert [line["step"] for line in read_metrics(config) if "lr" in line] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.nightly
def test_a_folder_that_cannot_be_made_is_refused_at_the_start(config, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file/run cannot be written"):
        train(config, [f"exp_manager.explicit_log_dir={tmp_path}/file/run"])


@pytest.fixture
def poisoned(tiny, tmp_path):
    """Two replicas, and 8 rows in file order, of which the third alone gives NaN."""
    backbone = shutil.copytree(tiny("qwen2"), tmp_path / "backbone")
    config = make_config(
        tmp_path, backbone, on_device(2) | {"trainer.max_steps": 4, "model.data.shuffle": False}
    )
    (token,) = make_plan(config).tokenizer.encode("#")
    weights = load_file(backbone / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = float("nan")
    save_file(weights, backbone / "model.safetensors")
    rows = records(8)
    rows[2]["text"] = "#"
    write_rows(tmp_path / "train.jsonl", rows)
    config["trainer"]["devices"] = 2
    config["model"] |= {"data_parallel_size": 2, "optim": {"name": "adamw", "lr": 0.1}}
    config["model"]["prompt_tuning"] = {"new_prompt_init_text": "Kind of"}
    return config


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(poisoned, capfd):
    archive = train(poisoned)
    assert [loss is None for loss in read_metrics(poisoned, "train_loss")] == [True, False] * 2
    assert capfd.readouterr().err.count("train.jsonl, line 1, 2, 3, 4.") == 2
    assert len(read_metrics(poisoned, "skipped_rows")[0]) == 4
    assert np.isfinite(read_archive(archive).tasks["kind"].arrays["embeddings"]).all()


@pytest.mark.nightly
def test_too_many_such_steps_in_a_row_stop_the_run(poisoned):
    with pytest.raises(PtuneError, match=r"Step 2 had a loss of nan.*2 steps in a row"):
        train(poisoned, ["model.global_batch_size=8", "trainer.max_skipped_steps=2"])
    assert read_status(poisoned)["status"] == "failed"
    assert not (run_folder(poisoned) / "prompts.ptune").exists()
