from copy import deepcopy

import pytest

from megatron_ptune import UserError
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    KIND_TASK,
    READING_TASKS,
    TPMLP,
    make_config,
    make_plan,
)


@pytest.mark.parametrize(
    ("name", "changes", "tasks"),
    [
        ("gpt2", {}, [KIND_TASK | {"choices": "auto"}]),
        ("t5", TPMLP, [KIND_TASK]),
        ("gpt2", DEEP, DEEP_TASKS),
        ("bert", {}, READING_TASKS),
    ],
    ids=["choices", "p-tuning", "deep", "bert"],
)
def test_planning_leaves_the_config_as_it_was_read(tiny, tmp_path, name, changes, tasks):
    settings = make_config(tmp_path, tiny(name), changes, tasks)
    given = deepcopy(settings)
    job = read_job(settings)
    read = deepcopy(job.config)
    plan = plan_run(job, *open_job(job))
    assert settings == given
    assert job.config == read
    assert job.config.model_dump(exclude_unset=True) == read.model_dump(exclude_unset=True)
    assert (read.model.micro_batch_size, plan.loop.batch.micro_size) == (None, 4)


def test_a_run_without_speech_never_looks_for_the_speech_encoder(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), {"model.speech_encoder": str(tmp_path / "gone")})
    assert make_plan(config).prompts.external_widths == {}


@pytest.mark.parametrize(
    ("name", "task", "suited"),
    [
        ("bert", KIND_TASK, "classification, .*, retrieval or token-classification"),
        ("gpt2", READING_TASKS[0], "distillation, generation, preference or reward"),
    ],
)
def test_the_objectives_that_suit_the_backbone_are_listed(tiny, tmp_path, name, task, suited):
    with pytest.raises(UserError, match=f"it must be {suited}"):
        make_plan(make_config(tmp_path, tiny(name), tasks=[task]))
