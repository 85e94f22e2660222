"""`make gpu-check`, with a CPU in the GPU's place."""

import json
import logging
import math
import os
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.gpu.check import has_failed
from benchmarks.gpu.grid import COMPILED, OURS, PEFT, TINY, RowSize
from benchmarks.gpu.meters import covered_length
from benchmarks.gpu.pytest_run import run_pytest, run_pytest_in_parts
from benchmarks.gpu.results_file import ResultsFile
from benchmarks.gpu.turns import Turns
from benchmarks.gpu.worker import OutOfTimeError, Worker, WorkerError
from benchmarks.gpu_tables import check_report

SIZES = (RowSize(40, 2), RowSize(50, 2), RowSize(60, 2))
ONE_BACKBONE = replace(TINY, sizes=SIZES, turns=(("tiny", OURS), ("tiny", PEFT)))


class InThisProcess:
    """A worker without the seconds that a new process spends on imports."""

    def build(self, factory, *arguments, deadline):
        self.built = factory(*arguments)

    def call(self, method, *arguments, deadline):
        return getattr(self.built, method)(*arguments)

    def close(self):
        self.built = None


class Scripted:
    """A worker that raises `errors[side, tokens]`, and then fails as after a CUDA error."""

    def __init__(self, errors, gradients=None):
        self.errors, self.gradients, self.is_spoilt = errors, gradients or {}, False

    def build(self, factory, grid, backbone, side, *arguments, deadline):
        self.side = side

    def call(self, method, size=None, *, deadline):
        if self.is_spoilt:
            raise WorkerError("spoilt")
        if method != "time":
            return 1.0
        if (self.side, size.tokens) in self.errors:
            self.is_spoilt = True
            raise self.errors[self.side, size.tokens]
        return {"step_ms": 1, "loss": 5}, self.gradients.get(self.side, [1, 0])

    def close(self):
        pass


def measure(folder, grid, start_worker, seconds=3600):
    """What the results file holds in the end."""
    results = ResultsFile(folder / "results.json", {}, grid)
    Turns(grid, "cpu", results, folder, seconds, start_worker).run()
    return json.loads(results.path.read_text())


def reasons(results, side):
    return [case[side].get("not_measured") for case in results["cases"][: len(SIZES)]]


@pytest.mark.parametrize("backbone", TINY.backbones)
def test_both_sides_are_measured_on_the_same_weights_and_rows(tmp_path, monkeypatch, backbone):
    logger = logging.getLogger("megatron_ptune")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr("benchmarks.gpu.side.peak_flops", lambda device, dtype: 1e11)
    grid = replace(
        TINY,
        backbones={backbone: TINY.backbones[backbone]},
        sizes=SIZES[:1],
        turns=((backbone, OURS), (backbone, PEFT)),
    )
    results = measure(tmp_path, grid, InThisProcess)

    (case,) = results["cases"]
    for side in (OURS, PEFT):
        assert "not_measured" not in case[side]
        assert len(case[side]["steps_ms"]) == grid.steps
        assert case[side]["mean_row_tokens"] == pytest.approx(40, abs=2)
        assert min(case[side][key] for key in ("step_ms", "busy_share", "peak_gb")) > 0
    assert case[OURS]["gradient_cosine"] > 0.99
    assert case[COMPILED] == {"not_measured": "not reached"}
    assert f"| {backbone} | 40 × 2 | {case[OURS]['step_ms']:.1f} |" in check_report(results)
    assert not has_failed(results)


@pytest.mark.parametrize(
    ("side", "error", "fails"),
    [
        (OURS, WorkerError("illegal address"), True),
        (OURS, OutOfTimeError(), False),
        (PEFT, WorkerError("out of memory"), False),
    ],
)
def test_a_failing_cell_loses_no_other(tmp_path, side, error, fails):
    results = measure(tmp_path, ONE_BACKBONE, partial(Scripted, {(side, 50): error}))
    assert reasons(results, side) == [None, str(error), None]
    assert reasons(results, OURS if side == PEFT else PEFT) == [None] * 3
    assert results["cases"][0][side]["busy_not_measured"] == "spoilt"
    assert has_failed(results) == fails


def test_a_run_that_is_cut_off_leaves_what_it_had(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        measure(tmp_path, ONE_BACKBONE, partial(Scripted, {(PEFT, 50): KeyboardInterrupt()}))
    results = json.loads((tmp_path / "results.json").read_text())
    assert reasons(results, OURS) == [None] * 3
    assert reasons(results, PEFT) == [None, "not reached", "not reached"]


def test_nothing_is_started_after_the_deadline(tmp_path):
    results = measure(tmp_path, ONE_BACKBONE, partial(Scripted, {}), seconds=0)
    assert reasons(results, OURS) == reasons(results, PEFT) == ["out of time"] * 3


@pytest.mark.parametrize("gradient", [[0, 1], [math.nan, 0]])
def test_a_wrong_gradient_is_no_measurement(tmp_path, gradient):
    results = measure(tmp_path, ONE_BACKBONE, partial(Scripted, {}, {OURS: gradient}))
    assert reasons(results, OURS) == ["its loss or gradient is not PEFT's"] * 3
    assert has_failed(results)


def test_overlapping_kernels_count_once():
    assert covered_length([(10, 11), (0, 4), (1, 2), (3, 6)]) == 7


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        methods = partial(SimpleNamespace, root=math.sqrt, crash=os._exit, sleep=time.sleep)
        worker.build(methods, deadline=time.monotonic() + 200)
        yield worker


def test_a_worker_reports_an_error_and_its_own_end(worker):
    call = partial(worker.call, deadline=time.monotonic() + 200)
    with pytest.raises(WorkerError, match="ValueError"):
        call("root", -1)
    assert call("root", 4) == 2
    with pytest.raises(WorkerError, match="ended with status 3"):
        call("crash", 3)


def test_a_worker_that_hangs_is_stopped(worker):
    with pytest.raises(OutOfTimeError):
        worker.call("sleep", 3600, deadline=time.monotonic() + 0.2)
    with pytest.raises(WorkerError):
        worker.call("root", 4, deadline=time.monotonic() + 200)


@pytest.mark.parametrize(
    ("body", "seconds", "outcome"),
    [("pass", 200, "passed"), ("1 / 0", 200, "failed"), ("time.sleep(3600)", 0.2, "out of time")],
)
def test_the_outcome_of_the_tests_is_kept(tmp_path, monkeypatch, body, seconds, outcome):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(f"import time\ndef test_it(): {body}\n")
    tests = run_pytest([str(tmp_path)], seconds)
    assert tests["outcome"] == outcome
    assert len(tests["failures"]) == (outcome == "failed")
    assert has_failed({"tests": tests, "cases": []}) == (outcome != "passed")


def test_a_failure_in_one_part_fails_the_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--part')"
    )
    body = "assert pytestconfig.getoption('part') == '0/2'"
    (tmp_path / "test_it.py").write_text(f"def test_it(pytestconfig): {body}\n")
    tests = run_pytest_in_parts([str(tmp_path)], 200, parts=2)
    assert (tests["outcome"], len(tests["failures"])) == ("failed", 1)
    assert tests["summary"].startswith("1 passed")
