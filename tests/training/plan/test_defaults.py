import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from megatron_ptune import UserError, train
from megatron_ptune.config.schema import Config
from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.build import build_train_step
from tests.support.models import edit_config, write_model
from tests.support.runs import (
    DEEP,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    TPMLP,
    make_config,
    make_plan,
    make_train_step,
    run_folder,
    vectors_of,
)


def resolved_config(config):
    """With the choices that wait for the weights."""
    plan = make_plan(config)
    _, record = build_train_step(plan, join_world(plan.placement))
    return Config.model_validate(record.archive.provenance)


def test_few_answers_start_a_prompt_and_many_do_not(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), tasks=[KIND_TASK, ECHO_TASK])
    train(config)
    starts = yaml.safe_load((run_folder(config) / "config.yaml").read_text())["model"]
    assert starts["prompt_tuning"] == {
        "new_prompt_init_methods": ["text", "vocab"],
        "new_prompt_init_text": [" fruit tool Text: Kind:", None],
        "start_scale": 40,
    }


def test_a_runs_config_can_be_given_another_template(tiny, tmp_path):
    train(config := make_config(tmp_path, tiny("gpt2")))
    again = yaml.safe_load((run_folder(config) / "config.yaml").read_text())
    again["model"]["task_templates"][0]["prompt_template"] = "<|VIRTUAL_PROMPT_0|>{word}: {label}"
    assert make_plan(again).prompts.tasks["kind"].main_fields == ("word",)


def test_a_template_alone_is_enough(tiny, tmp_path):
    task = {key: x for key, x in KIND_TASK.items() if key != "total_virtual_tokens"}
    (row,) = make_plan(make_config(tmp_path, tiny("gpt2"), tasks=[task])).data.training.rows[:1]
    assert (row.decoder_ids < 0).sum() == 20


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
        config = resolved_config(make_config(tmp_path, backbone, changes))
        model = config.model
        return model.optim.lr, config.trainer.gradient_clip_val, model.p_tuning.output_scale or 1

    ratios = [a / b for a, b in zip(chosen(large), chosen(tiny("qwen2")), strict=True)]
    assert ratios == pytest.approx(growth)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "muon"),
        (DEEP, "muon"),
        ({"model.optim": {"lr": 0.3, "momentum": 0.5}}, "muon"),
        ({"model.virtual_prompt_style": "p-tuning"}, "adamw"),
        ({"model.optim.lr": 0.3}, "muon"),
        ({"model.optim.betas": [0.9, 0.99]}, "adamw"),
        ({"model.optim.weight_decay": 0.01}, "muon"),
        ({"model.optim.name": "adafactor"}, "adafactor"),
    ],
)
def test_muon_is_the_default_unless_a_key_is_adams_alone(tiny, tmp_path, changes, name):
    assert make_plan(make_config(tmp_path, tiny("gpt2"), changes)).loop.optimizer == name


@pytest.mark.parametrize("style", [{}, DEEP])
@pytest.mark.parametrize(
    ("key", "value"), [("lr", 1e-4), ("lr", 30.0), ("weight_decay", 0.1), ("module_lr", 0.1)]
)
def test_an_optimisers_key_changes_no_other_setting(tiny, tmp_path, style, key, value):
    key = f"model.optim.{key}"
    usual, given = (
        resolved_config(make_config(tmp_path, tiny("gpt2"), style | x)) for x in ({}, {key: value})
    )
    assert given.model_dump() == usual.with_values({key: value}).model_dump()


def test_a_rate_in_nemos_own_config_is_adams(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), {"trainer.logger": False, "model.optim.lr": 0.3})
    assert make_plan(config).loop.optimizer == "adamw"


def test_muon_is_refused_for_a_network(tiny, tmp_path):
    muon = {"model.optim.name": "muon"}
    for name, changes, tasks in (("gpt2", TPMLP, [KIND_TASK]), ("bert", {}, READING_TASKS)):
        with pytest.raises(UserError, match="muon trains prompts alone"):
            make_plan(make_config(tmp_path, tiny(name), changes | muon, tasks))


def test_a_backbone_of_many_layers_keeps_adam_and_its_rate(tiny, tmp_path):
    tall = shutil.copytree(tiny("qwen2"), tmp_path / "tall")
    weights = load_file(tall / "model.safetensors")
    first = {key: x for key, x in weights.items() if ".0." in key}
    weights |= {k.replace(".0.", f".{n}."): x.clone() for k, x in first.items() for n in range(13)}
    save_file(weights, tall / "model.safetensors")
    edit_config(tall, num_hidden_layers=13, layer_types=None)
    low, high = (
        resolved_config(make_config(tmp_path, backbone)).model.optim
        for backbone in (tall, tiny("qwen2"))
    )
    assert (low.name, high.name) == ("adamw", "muon")
    assert low.lr / high.lr == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "scale"),
    [
        ({}, 40),
        ({"model.optim": {"name": "muon", "lr": 0.01}}, 1),
        ({"model.prompt_tuning.start_scale": 3}, 3),
    ],
)
def test_a_start_is_enlarged_only_for_a_high_rate(tiny, tmp_path, changes, scale):
    found, words = (
        vectors_of(make_train_step(make_config(tmp_path, tiny("gpt2"), each))[1].table)["kind"]
        for each in (changes, {"model.optim.name": "adamw"})
    )
    torch.testing.assert_close(found, scale * words)


@pytest.mark.parametrize(("optimizer", "share"), [("adamw", 0.02), ("muon", 1)])
def test_a_stored_prompt_gets_the_high_rate_only_if_it_is_large(tiny, tmp_path, optimizer, share):
    old = train(make_config(tmp_path / "old", tiny("gpt2"), {"model.optim.name": optimizer}))
    going_on = {"model.restore_path": str(old), "model.new_tasks": ["kind"]}
    stored, fresh = (
        resolved_config(make_config(tmp_path, tiny("gpt2"), changes)).model.optim.lr
        for changes in (going_on, {})
    )
    assert stored / fresh == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(("layers", "rate"), [(12, 0.04), (30, 0.016)])
def test_a_deep_prompts_rate_falls_with_the_layers(tmp_path, layers, rate):
    backbone = write_model(tmp_path / "backbone", "llama3", num_hidden_layers=layers)
    assert resolved_config(make_config(tmp_path, backbone, DEEP)).model.optim.lr == rate


@pytest.mark.parametrize(
    ("layers", "style", "is_named"),
    [(13, None, True), (12, None, False), (13, "prompt-tuning", False)],
)
def test_the_better_method_is_named_for_many_layers(
    copy_of, tmp_path, caplog, layers, style, is_named
):
    edit_config(backbone := copy_of("gpt2"), n_layer=layers)
    plan = make_plan(make_config(tmp_path, backbone, {"model.virtual_prompt_style": style}))
    assert plan.prompts.tasks["kind"].depth == "input"
    assert ("Set deep-prompt-tuning" in caplog.text) == is_named
