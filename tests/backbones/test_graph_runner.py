"""Padding to a graph's shapes, with the graph's function called in place of its replay."""

import math
from dataclasses import replace

import pytest

from megatron_ptune.backbones import graph_runner
from megatron_ptune.parallel.microbatches import reconfigured_microbatches
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    loss_and_gradient,
    make_config,
    make_train_step,
    relative_error,
)


@pytest.fixture
def recorded(monkeypatch):
    functions = []

    def record(function, _example):
        functions.append(function)
        return function

    monkeypatch.setattr(graph_runner, "Graph", record)
    return functions


def with_graph_runner(config, work_limit=math.inf):
    plan, train_step = make_train_step(config)
    model = train_step.runner.model
    graphs = graph_runner.CudaGraphRunner(model.stage, work_limit)
    train_step.runner.model = replace(model, graph_runner=graphs)
    return list(plan.data.training.rows), train_step


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5", "bert"])
def test_padding_changes_no_loss_or_gradient(tiny, tmp_path, recorded, name, deep):
    tasks = READING_TASKS if name == "bert" else DEEP_TASKS if deep else [KIND_TASK, ECHO_TASK]
    config = make_config(tmp_path, tiny(name), DEEP if deep else {}, tasks)
    (rows, padded), (_, plain) = with_graph_runner(config), make_train_step(config)
    for batch in (rows[:3], rows, rows[4:8]):
        (loss, gradient), (expected_loss, expected) = (
            loss_and_gradient(train_step, batch) for train_step in (padded, plain)
        )
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradient, expected) < 1e-4
    assert len(recorded) == 2  # the third batch fits the second's graph


def test_a_microbatch_past_the_limit_leaves_the_graph_as_it_is(tiny, tmp_path, recorded):
    rows, train_step = with_graph_runner(make_config(tmp_path, tiny("gpt2")), work_limit=1e6)
    for batch in (rows[:2], rows * 2, rows[:2]):
        loss_and_gradient(train_step, batch)
    assert len(recorded) == 1


def test_a_linear_probe_records_nothing(tiny, tmp_path, recorded):
    probe = READING_TASKS[0] | {"prompt_template": "{text}", "total_virtual_tokens": 0}
    rows, train_step = with_graph_runner(make_config(tmp_path, tiny("bert"), tasks=[probe]))
    with reconfigured_microbatches(train_step.world, len(rows), 4):
        assert train_step.run(rows, 1, 0.01).grad_norm > 0
    assert not recorded
