import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file

from megatron_ptune import train
from tests.support.runs import (
    DEEP,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    make_plan,
    make_tuner,
    run_folder,
)


def test_few_answers_start_a_prompt_and_many_do_not(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), tasks=[KIND_TASK, ECHO_TASK])
    train(config)
    starts = yaml.safe_load((run_folder(config) / "config.yaml").read_text())["model"]
    assert starts["prompt_tuning"] == {
        "new_prompt_init_methods": ["text", "vocab"],
        "new_prompt_init_text": [" fruit tool Text: Kind:", None],
    }


def test_a_template_alone_is_enough(tiny, tmp_path):
    task = {key: x for key, x in KIND_TASK.items() if key != "total_virtual_tokens"}
    (row,) = make_plan(make_config(tmp_path, tiny("gpt2"), tasks=[task])).training.rows[:1]
    assert (row.text < 0).sum() == 20


@pytest.mark.parametrize(
    ("changes", "growth"),
    [
        ({}, (100, 0.01, 1)),
        (DEEP, (1, 1, 1)),
        ({"model.virtual_prompt_style": "p-tuning"}, (1, 1, 100)),
        ({"model.optim.lr": 0.1, "trainer.gradient_clip_val": 2}, (1, 1, 1)),
    ],
)
def test_rate_clipping_and_output_follow_the_word_vectors(tiny, tmp_path, changes, growth):
    large = shutil.copytree(tiny("qwen2"), tmp_path / "large")
    weights = load_file(large / "model.safetensors")
    weights["model.embed_tokens.weight"] *= 100
    save_file(weights, large / "model.safetensors")

    def chosen(backbone):
        config = make_tuner(make_config(tmp_path, backbone, changes))[0].config
        model = config.model
        return model.optim.lr, config.trainer.gradient_clip_val, model.p_tuning.output_scale or 1

    ratios = [a / b for a, b in zip(chosen(large), chosen(tiny("qwen2")), strict=True)]
    assert ratios == pytest.approx(growth)
