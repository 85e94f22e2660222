"""`make bench`, on tiny backbones."""

import json
import sys
from multiprocessing.pool import ThreadPool

import pytest

from benchmarks import speed, training
from benchmarks.cases import Case
from benchmarks.contenders import Ours
from benchmarks.limit import needed_flops
from benchmarks.peer_tuning import PeerRun, peer_test_accuracy, peer_validation_loss
from tests.support.suites import nightly


@pytest.fixture
def tiny_case(tiny, tmp_path):
    rows = [{"word": "a cat " * count, "kind": "animal"} for count in range(1, 5)]
    (tmp_path / "training.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda name, deep=False: Case(str(tiny(name)), tmp_path, 2, virtual_tokens=4, deep=deep)


@pytest.fixture
def compare(monkeypatch):
    """With the peers in a thread, since a new process spends seconds on imports."""
    monkeypatch.setattr(speed, "peak_flops", lambda device: 1e11)
    with ThreadPool(1) as pool:
        yield lambda case: speed.compare_speed(case, 1, pool, compiled=False)


@pytest.mark.parametrize(
    ("name", "deep"),
    [("gpt2", False), *nightly(("gpt2", True), ("flan-t5", False), ("llama3", True))],
)
def test_each_side_is_timed_and_has_pefts_loss(tiny_case, compare, name, deep):
    figures = compare(tiny_case(name, deep))
    sides = {key.removesuffix("_seconds") for key in figures if key.endswith("_seconds")}
    assert sides == {"ours", "ours_same_matmul", "peft"}


def test_a_loss_that_is_not_pefts_stops_the_benchmark(tiny_case, compare, monkeypatch):
    monkeypatch.setattr(Ours, "_step", lambda self, rows: 1.0)
    with pytest.raises(SystemExit, match="the loss of ours"):
        compare(tiny_case("gpt2"))


@pytest.mark.parametrize("name", ["gpt2", *nightly("flan-t5")])
def test_the_lora_peer_learns_and_is_scored(tiny_case, name):
    case = tiny_case(name)
    files = [f"model.data.{x}_ds={case.data / 'training.jsonl'}" for x in ("validation", "test")]
    plan = case.plan("trainer.max_steps=40", *files)
    run = PeerRun(plan, 0.01)
    for step in range(40):
        run.step(step)
    untuned, tuned = PeerRun(plan, 0.01).model, run.model
    assert peer_validation_loss(plan, tuned) < peer_validation_loss(plan, untuned)
    assert [peer_test_accuracy(plan, x) for x in (untuned, tuned)] == [0, 1]


def test_a_deep_prompts_tokens_need_no_products_with_weights(tiny_case):
    plan = tiny_case("gpt2", deep=True).plan()
    architecture, rows = plan.backbone.architecture, plan.data.batch(0)
    saved = needed_flops(architecture, rows) - needed_flops(architecture, rows, deep=True)
    width = 24
    weights = 3 * 12 * width**2 + 2 * width**2  # of the last of four layers, only keys and values
    among_themselves = 3 * 4**2 // 2
    assert saved == 4 * 4 * weights + 12 * width * among_themselves


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--record --steps 3", "10 steps or more"),
        ("--cases mean --only memory", "--cases goes with"),
        ("--cases mean --backbone gpt2", "--cases goes with"),
        ("--no-compile --only bf16", "go with --only speed"),
    ],
)
def test_options_that_do_not_go_together_are_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["training", "--data", "data", *arguments.split()])
    with pytest.raises(SystemExit):
        training.parse_options()
    assert message in capsys.readouterr().err
