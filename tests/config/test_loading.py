from pathlib import Path

import pytest

from megatron_ptune import UserError
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import load_settings, to_yaml
from megatron_ptune.planning.ineffective import (
    check_batch_ramp,
    settings_without_effect,
    settle_tasks,
)

SHORT = """\
name: shop
exp_manager:
  explicit_log_dir: out/${name}
model:
  language_model_path: somewhere
  optim: {lr: 1e-4}
  task_templates:
    - taskname: price
      prompt_template: "<|VIRTUAL_PROMPT_0|>{item} costs ${price}"
      total_virtual_tokens: 5
      answer_field: price
"""
TASK = "model.task_templates.0"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=SHORT):
        (tmp_path / "config.yaml").write_text(text)
        config = load_settings(Config, tmp_path / "config.yaml", overrides)
        settle_tasks(config.model)
        check_batch_ramp(config.model)
        return config

    return load


def test_a_short_file_is_enough(load):
    config = load()
    assert config.run_folder == "out/shop"
    assert config.model.optim.lr == 1e-4
    assert config.model.new_tasks == ["price"]
    assert config.model.task_templates[0].virtual_token_splits == [5]
    assert not list(settings_without_effect(config, encoder_decoder=False))


def test_a_dollar_sign_before_a_field_is_not_an_interpolation(load):
    assert load().model.task_templates[0].prompt_template.endswith("costs ${price}")
    template = r"<|VIRTUAL_PROMPT_0|>Item: {item} \${price}"
    config = load(f"{TASK}.prompt_template={template}")
    assert config.model.task_templates[0].prompt_template == template


def test_overrides_replace_and_add(load):
    config = load("name=other", "trainer.precision=bf16-mixed", "model.data.train_ds=[a,b]")
    assert (config.run_folder, config.trainer.precision) == ("out/other", "bf16")
    assert config.model.data.train_ds == ["a", "b"]


def test_a_resolved_config_reads_back_the_same(load):
    config = load("trainer.max_steps=-1", "trainer.val_check_interval=1.0")
    again = load(text=to_yaml(config))
    assert again.model_dump() == config.model_dump()
    assert isinstance(again.trainer.val_check_interval, float)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", r"trainer\.max_step: unknown .* mean 'max_steps'"),
        ("model.context_parallel=true", r"model\.context_parallel: unknown or unsupported"),
        ("model.global_batch_size=0", r"global_batch_size: should be greater .*, not 0"),
        ("model.global_batch_size=true", "global_batch_size: should be a number, not true"),
        ("model.optim.lr=.nan", r"model\.optim\.lr: should be"),
        ("model.optim=adamw", r"model\.optim: should be a section"),
        ("model.p_tuning.encoder_type=gru", "encoder_type: should be 'tpmlp', .* not 'gru'"),
        ("trainer.val_check_interval=1.5", "val_check_interval: should be a whole number"),
        ("model.language_model_path=???", r"language_model_path is \?\?\?"),
        ("model.language_model_path=null", "language_model_path: is required"),
        ("name=${nowhere}", "nowhere"),
        ("model.task_templates.price.answer_field=x", "goes by its number"),
        ("max_steps", "is not an override"),
        ("model.new_tasks=[prize]", "'prize' has no template. Did you mean 'price'"),
        ("model.rampup_batch_size=[4,5,100]", "do not lead up to global_batch_size 16"),
        ("model.prompt_tuning.new_prompt_init_methods=[text]", "starts from text, but has none"),
        ("model.prompt_tuning.new_prompt_init_text=[a,b]", "has 2 values. Give one for each"),
        (f"{TASK}.virtual_token_splits=[4]", r"\[0\]\.virtual_token_splits: adds up to 4"),
        (f"{TASK}.virtual_token_splits=[2,3]", "the template has 1 marker"),
        (f"{TASK}.total_virtual_tokens=0", "no virtual tokens to train"),
        (f"{TASK}.answer_field=null", "answer_field: is missing"),
        (f"{TASK}.answer_field=item", r"Put \{item\} last"),
        (f"{TASK}.truncate_field=items", "no {items}. Did you mean 'item'"),
        (f"{TASK}.truncate_field=price", "is the answer, which is never cut"),
        (f"{TASK}.prompt_template={{price}}", "no place for its 5 virtual tokens"),
        (f"{TASK}.prompt_template={{item {{price}}", "character 1 is not part of a"),
        (f"{TASK}.prompt_template=<|VIRTUAL_PROMPT_1|>{{price}}", "Number them from 0"),
        (f"{TASK}.prompt_template=<|virtual_prompt_0|>{{price}}", "is not a marker"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(load, override, message):
    with pytest.raises(UserError, match=message) as raised:
        load(override)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHORT + "name: again\n", "line 12: name is given twice"),
        (SHORT + "\ttrainer: {}\n", "line 12: "),
        ("", "holds no settings"),
    ],
)
def test_a_broken_file_names_its_line(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["model.p_tuning.encoder_type=lstm"], "model.p_tuning"),
        (["model.virtual_prompt_style=p-tuning", "model.p_tuning.num_layers=3"], "num_layers"),
        (["model.optim.name=adafactor", "model.optim.betas=[0.5,0.9]"], "betas"),
        (["model.optim.name=muon", "model.optim.betas=[0.5,0.9]"], "betas"),
        (["model.optim.name=adamw", "model.optim.momentum=0.5"], "momentum"),
        (["model.hysteresis=2"], "hysteresis"),
        (["model.data.num_workers=2"], "num_workers"),
        (["model.data.add_sentinel_to_input=true"], "add_sentinel_to_input"),
    ],
)
def test_a_setting_without_effect_is_pointed_out(load, overrides, key):
    (sentence,) = settings_without_effect(load(*overrides), encoder_decoder=False)
    assert f"{key} has no effect" in sentence


def test_the_shipped_configs_are_valid():
    paths = list((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert paths
    for path in paths:
        settle_tasks(load_settings(Config, path).model)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("90", 90), ("1:30:00", 5400), ("1:00:00:10", 86410), ("{hours: 1, minutes: 1}", 3660)],
)
def test_the_ways_to_write_a_time_limit(load, written, seconds):
    assert load(f"trainer.max_time={written}").trainer.max_time == seconds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = SHORT.replace("costs", "coûte €").replace("\n", "\r\n\r\n").rstrip()
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    (task,) = load_settings(Config, tmp_path / "config.yaml").model.task_templates
    assert task.prompt_template == "<|VIRTUAL_PROMPT_0|>{item} coûte € ${price}"


def test_values_stay_as_typed(load):
    typed = ["007", "1.50", "1e3", "+5", "1_000", "0x1F", "no", "True", "2026-1-5", "1:30", "7"]
    typed += ["a \u2028 b", "a\x85b"]
    config = load(text=SHORT + f"      choices: [{', '.join(typed)}]\n")
    assert config.model.task_templates[0].choices == typed
    assert load(text=to_yaml(config)).model.task_templates[0].choices == typed


def test_numbers_and_switches_may_be_spelt_any_way(load):
    config = load("trainer.val_check_interval=1.00", "model.seed=007", "model.data.shuffle=No")
    assert repr(config.trainer.val_check_interval) == "1.0"
    assert (config.model.seed, config.model.data.shuffle) == (7, False)


def test_a_key_in_another_letter_case_names_the_right_one(load):
    with pytest.raises(UserError, match="Did you mean 'max_steps'"):
        load("trainer.MAX_STEPS=3")
