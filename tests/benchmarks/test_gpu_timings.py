"""`make gpu-timings`, with a CPU in the GPU's place."""

import json
import logging
import math
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.gpu import timings
from benchmarks.gpu.decoding_bytes import bytes_per_step
from benchmarks.gpu.grid import BESIDE_PEFT, FULL, OURS, PEFT, TINY, RowSize, Turn
from benchmarks.gpu.meters import covered_length
from benchmarks.gpu.random_inputs import RandomBackbone
from benchmarks.gpu.shapes import EXPERTS, QWEN
from benchmarks.gpu.sketch import cosine, sketch
from benchmarks.gpu.training_steps import TrainingSteps
from benchmarks.gpu.turns import Turns
from benchmarks.gpu.worker import OutOfTimeError, WorkerError
from megatron_ptune.inference.loading.model_plan import open_bare
from tests.support.processes import run
from tests.support.suites import nightly

SIZES = (RowSize(40, 2), RowSize(50, 2), RowSize(60, 2))
TWO_PARTS = replace(
    TINY,
    turns=(
        Turn("peft", BESIDE_PEFT, "tiny", OURS, SIZES),
        Turn("t5", BESIDE_PEFT, "tiny", PEFT, SIZES),
    ),
)
LIMITS = {"matrix_peak_flops": 1e11, "bytes_per_second": 1e10}


class InThisProcess:
    """A worker without the seconds that a new process spends on imports."""

    def build(self, factory, *arguments, deadline):
        self.built = factory(*arguments)

    def call(self, method, *arguments, deadline):
        return LIMITS if method == "machine_limits" else getattr(self.built, method)(*arguments)

    def close(self):
        self.built = None


class Scripted:
    """A worker that raises `errors[side, tokens]`, and then fails as after a CUDA error."""

    def __init__(self, errors, gradient=(1.0, 0.0), step_ms=1):
        self.errors, self.gradient, self.step_ms = errors, gradient, step_ms
        self.is_spoilt = False

    def build(self, factory, grid, turn, *arguments, deadline):
        self.side = turn.side

    def call(self, method, size=None, *, deadline):
        if self.is_spoilt:
            raise WorkerError("spoilt")
        if method != "time":
            return LIMITS if method == "machine_limits" else 1.0
        if (self.side, size.tokens) in self.errors:
            self.is_spoilt = True
            raise self.errors[self.side, size.tokens]
        gradient = sketch(torch.tensor(self.gradient if self.side == OURS else (1.0, 0.0)))
        figures = {"step_ms": self.step_ms, "needed_flops_per_second": 1}
        return figures | {"loss": 5, "gradient": gradient}

    def close(self):
        pass


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """`measure(start_worker, *arguments)` runs the command, and is its exit status."""
    logger = logging.getLogger("megatron_ptune")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setenv("OUT", str(tmp_path))

    def measure(start_worker, *arguments, grid=TWO_PARTS):
        monkeypatch.setattr(timings, "TINY", grid)
        monkeypatch.setattr(timings, "Turns", partial(Turns, start_worker=start_worker))
        return timings.main(["--tiny", *arguments], time.monotonic())

    return measure


@pytest.fixture
def saved(tmp_path):
    """`saved(side, key)` is what each of that side's cases has in the results file."""

    def saved(side, key="not_measured"):
        cases = json.loads((tmp_path / "gpu_timings.json").read_text())["cases"]
        return [case.get(key) for case in cases if case["side"] == side]

    return saved


def only(*parts):
    """The tiny grid's turns of these parts, each with its last size."""
    turns = (replace(x, sizes=x.sizes[-1:]) for x in TINY.turns if x.part in parts)
    return replace(TINY, turns=tuple(turns))


def test_the_tiny_grid_tries_out_every_turn_of_the_full_one():
    tiny, full = ({(x.part, x.kind, x.side) for x in grid.turns} for grid in (TINY, FULL))
    assert tiny == full


@pytest.mark.parametrize("part", ["peft", "adapters", *nightly("t5")])
def test_both_sides_are_measured_on_the_same_weights_and_rows(measure, saved, capsys, part):
    assert measure(InThisProcess, grid=only(part)) == 0
    for side in (OURS, PEFT):
        assert saved(side) == [None]
        assert saved(side, "mean_row_tokens") == [pytest.approx(100, abs=2)]
        assert min(saved(side, key)[0] for key in ("step_ms", "busy_share", "peak_gb")) > 0
    assert saved(OURS, "gradient_cosine")[0] > 0.99
    assert f" | 100 × 2 | {saved(OURS, 'step_ms')[0]:.1f} |" in capsys.readouterr().out


def test_a_size_is_profiled_in_the_microbatches_that_it_was_timed_in(tmp_path):
    sizes = RowSize(40, batch=4), RowSize(100, batch=2)
    steps = TrainingSteps(TINY, Turn("peft", BESIDE_PEFT, "tiny", OURS, sizes), "cpu", tmp_path)
    for size in sizes:
        steps.time(size)
    steps.busy_share(sizes[0])
    assert steps._contender.micro_rows == 4


@pytest.mark.parametrize("part", ["decoding", *nightly("experts", "delta-net")])
def test_a_rate_counts_the_tokens_of_a_step(measure, saved, part):
    grid = only(part)
    assert measure(InThisProcess, grid=grid) == 0
    for side in {turn.side for turn in grid.turns}:
        assert set(saved(side)) == {None}
        rate, step_ms = (saved(side, key)[-1] for key in ("tokens_per_second", "step_ms"))
        assert rate * step_ms / 1000 == pytest.approx(3, rel=0.05)


@pytest.mark.nightly
def test_both_attention_kernels_are_timed_on_the_same_rows(tmp_path):
    code = f"""
from tests.support.stand_in.device import install
install()
import json
from benchmarks.gpu.attention_calls import AttentionCalls
from benchmarks.gpu.grid import ATTENTION, TINY
from tests.support.devices import GPU
turns = [turn for turn in TINY.turns if turn.kind == ATTENTION]
subjects = [AttentionCalls(TINY, turn, str(GPU), {str(tmp_path)!r}) for turn in turns]
print(json.dumps([[subject.time(size) for subject in subjects] for size in turns[0].sizes]))
"""
    result = run([sys.executable, "-c", code])
    assert result.returncode == 0, result.stderr
    unshared, shared = json.loads(result.stdout)
    for flash, triton in (unshared, shared):
        assert min(x[key] for x in (flash, triton) for key in ("forward_ms", "step_ms")) > 0
        assert cosine(flash["gradient"], triton["gradient"]) > 0.99


def test_long_rows_have_just_their_length(measure, saved):
    assert measure(InThisProcess, grid=only("long-rows")) == 0
    assert saved(OURS, "mean_row_tokens") == [200]


def test_a_figure_is_void_if_a_kernel_fell_back(measure, saved):
    class FallingBack(InThisProcess):
        def build(self, *arguments, deadline):
            super().build(*arguments, deadline=deadline)
            logging.getLogger("megatron_ptune.kernels").warning("It is off, because it failed.")

    assert measure(FallingBack, grid=only("long-rows")) == 1
    assert saved(OURS) == ["It is off, because it failed."]


def test_a_side_without_its_package_is_skipped(measure, saved, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.turns.installed_version", lambda package: None)
    assert measure(partial(Scripted, {})) == 0
    assert (saved(OURS), saved(PEFT)) == ([None] * 3, ["peft is not installed"] * 3)


@pytest.mark.parametrize(
    ("side", "error", "status"),
    [
        (OURS, WorkerError("illegal address"), 1),
        (OURS, OutOfTimeError(), 0),
        (PEFT, WorkerError("out of memory"), 0),
    ],
)
def test_a_failing_cell_loses_no_other(measure, saved, side, error, status):
    assert measure(partial(Scripted, {(side, 50): error})) == status
    assert saved(side) == [None, str(error), None]
    assert saved(OURS if side == PEFT else PEFT) == [None] * 3
    assert saved(side, "busy_not_measured")[0] == "spoilt"


def test_a_run_that_is_cut_off_leaves_what_it_had_and_can_be_resumed(measure, saved):
    with pytest.raises(KeyboardInterrupt):
        measure(partial(Scripted, {(PEFT, 50): KeyboardInterrupt()}))
    assert saved(PEFT) == [None, "not reached", "not reached"]

    assert measure(partial(Scripted, {}, step_ms=2), "--resume") == 0
    assert (saved(OURS, "step_ms"), saved(PEFT, "step_ms")) == ([1, 1, 1], [1, 2, 2])
    assert saved(OURS, "gradient_cosine") == [1, 1, 1]


def test_a_failure_stands_until_its_case_is_measured(measure, saved):
    measure(partial(Scripted, {(OURS, 50): WorkerError("illegal address")}))
    assert measure(partial(Scripted, {}), "--resume", "--seconds=0") == 1
    assert saved(OURS) == [None, "illegal address", None]
    assert measure(partial(Scripted, {}), "--resume") == 0


def test_one_part_is_measured_again_and_the_others_stay(measure, saved):
    measure(partial(Scripted, {}))
    measure(partial(Scripted, {}, step_ms=2), "--only", "t5")
    assert (saved(OURS, "step_ms"), saved(PEFT, "step_ms")) == ([1] * 3, [2] * 3)
    measure(partial(Scripted, {}, step_ms=3))
    assert saved(OURS, "step_ms") == saved(PEFT, "step_ms") == [3] * 3


def test_only_this_machines_results_are_resumed(measure, saved, tmp_path):
    with pytest.raises(SystemExit, match="there is no"):
        measure(partial(Scripted, {}), "--resume")
    measure(partial(Scripted, {}))
    path = tmp_path / "gpu_timings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hardware": "1 other GPU"}))
    with pytest.raises(SystemExit, match="other hardware"):
        measure(partial(Scripted, {}), "--resume")
    assert saved(OURS) == [None] * 3


def test_nothing_is_started_after_the_deadline(measure, saved):
    assert measure(partial(Scripted, {}), "--seconds=0") == 0
    assert saved(OURS) == saved(PEFT) == ["out of time"] * 3


@pytest.mark.parametrize("gradient", [(0.0, 1.0), (math.nan, 0.0)])
def test_a_wrong_gradient_is_no_measurement(measure, saved, gradient):
    assert measure(partial(Scripted, {}, gradient)) == 1
    assert saved(OURS) == ["its loss or gradient is not PEFT's"] * 3


def test_a_sketch_keeps_the_cosine():
    first, noise = torch.randn(2, 80_000, generator=torch.Generator().manual_seed(0))
    second = first + 0.5 * noise
    expected = torch.cosine_similarity(first, second, dim=0).item()
    assert cosine(sketch(first), sketch(second)) == pytest.approx(expected, abs=0.03)


def test_overlapping_kernels_count_once():
    assert covered_length([(10, 11), (0, 4), (1, 2), (3, 6)]) == 7


def architecture_of(name, folder):
    RandomBackbone(folder, FULL.shapes[name], torch.device("cpu"))
    return open_bare([f"model.language_model_path={folder}"]).backbone.architecture


def test_decoding_reads_the_weights_once_and_each_sequences_keys(tmp_path):
    size = partial(bytes_per_step, architecture_of(QWEN, tmp_path))
    layers, head = 6.525e9, 0.545e9
    assert size(None, 32, 0) == pytest.approx(2 * layers + 2 * head, rel=1e-3)
    assert size("int8", 1, 0) == pytest.approx(layers + 2 * head, rel=1e-3)
    assert size("nf4", 1, 0) == pytest.approx(4.5 / 8 * layers + 2 * head, rel=1e-3)
    assert size(None, 32, 100) - size(None, 32, 0) == 32 * 100 * 28 * 2 * 4 * 128 * 2


def test_a_larger_batch_reads_more_experts(tmp_path):
    size = partial(bytes_per_step, architecture_of(EXPERTS, tmp_path), None, keys=0)
    expert = 8 * 3 * 2048 * 768 * 2
    assert size(2) - size(1) == 7.5 * expert
    assert size(10_000) - size(1) == 120 * expert
