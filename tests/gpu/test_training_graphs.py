"""Training through CUDA graphs."""

import weakref

import pytest

from megatron_ptune import train
from megatron_ptune.kernels.attention import work_lists
from megatron_ptune.model.graphs import buckets, training_graphs
from tests.support.devices import ON_GPU, counted_graphs, needs_gpu
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    WINDOW_TASKS,
    loss_and_gradient,
    make_config,
    make_train_step,
    records,
    relative_error,
    write_rows,
)

pytestmark = needs_gpu

RECOMPUTE = {"model.activations_checkpoint_granularity": "full"}


@pytest.fixture
def recorded(monkeypatch):
    """The graphs so far. Buckets are as fine as suits tiny rows."""
    graphs, record = [], training_graphs.Graph

    def listed(*arguments):
        graphs.append(record(*arguments))
        return graphs[-1]

    monkeypatch.setattr(training_graphs, "Graph", listed)
    monkeypatch.setattr(buckets, "_MULTIPLE", 16)
    return graphs


class Pair:
    """A step with graphs, beside the CPU's plain one."""

    def __init__(self, folder, backbone, changes=None, tasks=(KIND_TASK,)):
        plan, self._plain = make_train_step(make_config(folder, backbone, changes, tasks))
        config = make_config(folder, backbone, (changes or {}) | ON_GPU, tasks)
        self.rows, self.graphed = list(plan.data.training.rows), make_train_step(config)[1]
        self.recorder = self.graphed.runner.model.recorder

    def assert_agree(self, rows):
        loss, gradient = loss_and_gradient(self.graphed, rows)
        expected_loss, expected = loss_and_gradient(self._plain, rows)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradient.cpu(), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "tasks"),
    [
        ("slim-gpt2", {}, [KIND_TASK, ECHO_TASK]),
        ("mistral", DEEP | RECOMPUTE, WINDOW_TASKS),  # a slim one's windows would hide a prompt
        ("slim-flan-t5", DEEP, DEEP_TASKS),
        ("slim-bert", {}, READING_TASKS),
    ],
)
def test_a_replay_gives_other_rows_gradient(
    tiny, tmp_path, recorded, monkeypatch, name, changes, tasks
):
    monkeypatch.setattr(buckets, "_MAX_PADDING", 1)  # so that two rows take the bucket of three
    pair = Pair(tmp_path, tiny(name), changes, tasks)
    for rows in (pair.rows[:3], pair.rows[2:0:-1]):
        pair.assert_agree(rows)
    assert len(recorded) == 1
    assert not pair.recorder.has_failed


def test_a_run_captures_its_largest_microbatch_first(tiny, tmp_path, recorded):
    changes = ON_GPU | {"trainer.max_steps": 6, "model.global_batch_size": 1}
    changes |= {"model.data.shuffle": False, "model.data.validation_ds": []}
    config = make_config(tmp_path, tiny("slim-gpt2"), changes)
    rows = [records(1)[0] | {"text": "fox " * count} for count in (1, 10, 20, 1, 10, 20)]
    write_rows(tmp_path / "train.jsonl", rows)
    with counted_graphs() as counts:
        train(config)
    assert len(recorded) == 3  # in the rows' order, each would have dropped those before it
    assert counts["replays"] > 2 * len(rows)


def test_work_lists_that_are_outgrown_only_grow(tiny, tmp_path, recorded, monkeypatch):
    monkeypatch.setattr(buckets, "_MULTIPLE", 64)
    monkeypatch.setattr(work_lists, "_SPARE_ITEMS", 0)
    pair = Pair(tmp_path, tiny("slim-gpt2"))
    for size in (1, 3, 1, 3):
        pair.assert_agree(pair.rows[:size])
    assert len(recorded) == 2


@pytest.mark.parametrize("fault", ["capture", "replay"])
def test_a_failing_graph_falls_back(tiny, tmp_path, recorded, monkeypatch, caplog, fault):
    record = training_graphs.Graph

    def faulty(function, *rest):
        if fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        return record(lambda *inputs: 2 * function(*inputs), *rest)

    monkeypatch.setattr(training_graphs, "Graph", faulty)
    pair = Pair(tmp_path, tiny("slim-gpt2"))
    for rows in (pair.rows[:2], pair.rows[2:4]):
        pair.assert_agree(rows)
    assert pair.recorder.has_failed
    assert caplog.text.count("model.cuda_graphs is off") == 1


def test_a_failure_in_validation_gives_trainings_memory_back(tiny, tmp_path, recorded):
    pair = Pair(tmp_path, tiny("slim-gpt2"))
    pair.assert_agree(pair.rows[:2])
    graph, pair.recorder.has_failed = weakref.ref(recorded.pop()), True
    pair.assert_agree(pair.rows[:2])
    assert graph() is None


def test_a_linear_probe_records_nothing(tiny, tmp_path, recorded):
    probe = READING_TASKS[0] | {"prompt_template": "{text}", "total_virtual_tokens": 0}
    pair = Pair(tmp_path, tiny("slim-bert"), tasks=[probe])
    assert pair.graphed.run(pair.graphed.runner.prepare(pair.rows[:4], 4), 1, 0.01).grad_norm > 0
    assert not recorded
