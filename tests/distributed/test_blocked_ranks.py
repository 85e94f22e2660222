"""Ranks that wait where no Python runs, as they do under NCCL, and with no launcher to end them."""

import signal
import sys

import pytest

from tests.support.devices import on_device
from tests.support.processes import run_as_srun
from tests.support.runs import make_config, read_status, write_config
from tests.support.suites import nightly_except

FAULTY = [sys.executable, "-m", "tests.support.faulty"]
KILLED = -signal.SIGKILL


@pytest.fixture
def config(tiny, tmp_path):
    changes = on_device(2) | {"trainer.max_steps": 6, "model.data_parallel_size": 2}
    return make_config(tmp_path, tiny("gpt2"), changes)


@pytest.fixture(autouse=True)
def _quiet_as_ptune_is(monkeypatch):
    """`ptune` sets this before it imports torch, which faulty.py has imported already."""
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")


def run_with(faults, *arguments):
    command = [*FAULTY, faults, *arguments]
    return run_as_srun(command, command)


FAULTS = [
    ("blocked:0,error:1", [1, 1], "ValueError: a fault on purpose"),
    ("blocked:0,killed:1", [1, KILLED], "Rank 0 lost contact"),
    ("mistake:0,blocked:1", [2, 2], "a mistake on purpose"),
    ("killed:0,blocked:1", [KILLED, 1], "Rank 1 lost contact"),
    ("blocked:0,blocked:1", [1, 1], "has made no progress for 12 seconds"),
]


@pytest.mark.parametrize(("faults", "statuses", "cause"), nightly_except(FAULTS, FAULTS[0]))
def test_a_blocked_rank_ends_with_the_jobs_cause(config, tmp_path, faults, statuses, cause):
    path = write_config(tmp_path, config)
    timeout = ["trainer.timeout=12"] if "progress" in cause else []
    found, log = run_with(faults, "train", "--config", path, *timeout)
    assert found == statuses, log
    assert log.count("error: ") == log.count(cause) == 1, log
    assert "Exception raised from" not in log
    status = read_status(config)
    assert (status["status"], status["step"]) == ("failed", 4)
    assert cause in status["reason"]


@pytest.mark.nightly
def test_an_exception_in_a_program_ends_its_blocked_ranks(config, tmp_path):
    statuses, log = run_with("blocked:0,error:1", "api", write_config(tmp_path, config))
    assert statuses == [1, 1], log
    assert log.count("ValueError: a fault on purpose") == 1, log
    assert "a fault on purpose" in read_status(config)["reason"]


@pytest.mark.nightly
def test_a_download_may_take_longer_than_the_timeout(config, tmp_path):
    path = write_config(tmp_path, config)
    statuses, log = run_with("slow_download:1", "train", "--config", path, "trainer.timeout=12")
    assert statuses == [0, 0], log
    assert read_status(config)["status"] == "finished"


@pytest.mark.nightly
def test_a_leader_that_has_stopped_may_take_its_time_to_clean_up(config, tmp_path):
    path = write_config(tmp_path, config)
    statuses, log = run_with("slow_dashboard:0,signalled:1", "train", "--config", path)
    assert statuses == [75, 75], log
    assert log.count("the dashboard has closed") == log.count("Stopped by SIGUSR1") == 1
