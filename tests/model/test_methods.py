"""The specs of a task's arrays, beside the arrays that a run really trains."""

import sys

import numpy as np
import pytest

from megatron_ptune.config.specs.prompt import layer_name
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.model.methods import array_specs, check_fits, is_trained_array, stored_methods
from megatron_ptune.model.methods.deep import DeepPrompt
from megatron_ptune.utils.errors import UserError
from tests.support.processes import run
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    KIND_TASK,
    READING_TASKS,
    make_config,
    make_train_step,
)


@pytest.mark.parametrize(
    ("name", "changes", "tasks"),
    [
        ("gpt2", {}, [KIND_TASK]),
        ("flan-t5", DEEP, DEEP_TASKS),
        ("qwen3_5", DEEP, DEEP_TASKS),
        ("bert", DEEP, READING_TASKS[:2]),
    ],
)
def test_the_planned_specs_are_those_of_the_finished_arrays(tiny, tmp_path, name, changes, tasks):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes, tasks))
    prompts = train_step.table.finished()
    assert list(prompts) == [task["taskname"] for task in tasks]
    for task, specs in plan.prompts.arrays.items():
        shapes = {key: array.shape for key, array in prompts[task].items()}
        assert shapes == {key: spec.shape for key, spec in specs.items()}
        assert array_specs(stored_methods(prompts[task]), plan.backbone.architecture) == specs
        assert all(map(is_trained_array, specs))


@pytest.mark.parametrize("fault", ["a layer more", "a layer fewer", "other heads", "uneven"])
def test_a_misshapen_deep_prompt_does_not_fit(tiny, fault):
    architecture = open_backbone(str(tiny("gpt2"))).architecture
    specs = array_specs([DeepPrompt(3)], architecture)
    prompt = {name: np.zeros(spec.shape, np.float32) for name, spec in specs.items()}
    check_fits("kind", prompt, architecture)

    array = prompt.pop(layer_name(1))
    prompt |= {
        "a layer more": {layer_name(1): array, layer_name(architecture.num_layers): array},
        "a layer fewer": {},
        "other heads": {layer_name(1): array[:, :, 1:]},
        "uneven": {layer_name(1): array[1:]},
    }[fault]
    with pytest.raises(UserError, match="other layers or heads"):
        check_fits("kind", prompt, architecture)


def test_listing_the_methods_needs_no_torch():
    code = (
        "import sys; from megatron_ptune.model.methods.method import METHODS; "
        "print(list(METHODS), 'torch' in sys.modules)"
    )
    assert run([sys.executable, "-c", code]).stdout.strip() == (
        "['deep', 'head', 'lora', 'projector', 'shallow'] False"
    )
