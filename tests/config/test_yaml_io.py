import pytest

from megatron_ptune import UserError
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import load_settings, to_yaml
from tests.support.short_config import SHORT, TASK, write_yaml


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=SHORT):
        return load_settings(Config, write_yaml(tmp_path, text), overrides)

    return load


def test_a_dollar_sign_before_a_field_is_not_an_interpolation(load):
    assert load().model.task_templates[0].prompt_template.endswith("costs ${price}")
    template = r"<|VIRTUAL_PROMPT_0|>Item: {item} \${price}"
    config = load(f"{TASK}.prompt_template={template}")
    assert config.model.task_templates[0].prompt_template == template


def test_overrides_replace_and_add(load):
    config = load("name=other", "trainer.precision=bf16-mixed", "model.data.train_ds=[a,b]")
    assert (config.run_folder, config.trainer.precision) == ("out/other", "bf16")
    assert config.model.data.train_ds == ("a", "b")


def test_a_resolved_config_reads_back_the_same(load):
    config = load("trainer.max_steps=-1", "trainer.val_check_interval=1.0")
    again = load(text=to_yaml(config.model_dump(mode="json")))
    assert again.model_dump() == config.model_dump()
    assert isinstance(again.trainer.val_check_interval, float)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", r"trainer\.max_step: unknown .* mean 'max_steps'"),
        ("model.context_parallel=true", r"model\.context_parallel: unknown or unsupported"),
        ("model.global_batch_size=0", r"global_batch_size: should be greater .*, not 0"),
        ("model.global_batch_size=true", "global_batch_size: should be a number, not true"),
        ("model.data_parallel_size=Auto", "integer.*not 'Auto'. It may also be 'auto'"),
        ("model.optim.lr=.nan", r"model\.optim\.lr: should be"),
        ("model.optim=adamw", r"model\.optim: should be a section"),
        ("model.p_tuning.encoder_type=gru", "encoder_type: should be 'tpmlp', .* not 'gru'"),
        ("trainer.val_check_interval=1.5", "val_check_interval: should be a whole number"),
        ("model.language_model_path=???", r"language_model_path is \?\?\?"),
        ("model.language_model_path=null", "language_model_path: is required"),
        ("name=${nowhere}", "nowhere"),
        ("model.task_templates.price.answer_field=x", "goes by its number"),
        ("max_steps", "is not an override"),
        ("model.rampup_batch_size=[4,5,100]", "do not lead up to global_batch_size 16"),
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
    ("written", "seconds"),
    [("90", 90), ("1:30:00", 5400), ("1:00:00:10", 86410), ("{hours: 1, minutes: 1}", 3660)],
)
def test_the_ways_to_write_a_time_limit(load, written, seconds):
    assert load(f"trainer.max_time={written}").trainer.max_time == seconds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    words = "coûte déjà très cher, et la livraison a été refusée à cause de ça:"
    text = SHORT.replace("costs", words).replace("\n", "\r\n\r\n").rstrip()
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    (task,) = load_settings(Config, tmp_path / "config.yaml").model.task_templates
    assert task.prompt_template == "<|VIRTUAL_PROMPT_0|>{item} " + words + " ${price}"


def test_values_stay_as_typed(load):
    typed = ["007", "1.50", "1e3", "+5", "1_000", "0x1F", "no", "True", "2026-1-5", "1:30", "7"]
    typed += ["a \u2028 b", "a\x85b"]
    config = load(text=SHORT + f"      choices: [{', '.join(typed)}]\n")
    assert config.model.task_templates[0].choices == tuple(typed)
    assert load(text=to_yaml(config.model_dump(mode="json"))).model.task_templates[
        0
    ].choices == tuple(typed)


def test_numbers_and_switches_may_be_spelt_any_way(load):
    config = load("trainer.val_check_interval=1.00", "model.seed=007", "model.data.shuffle=No")
    assert repr(config.trainer.val_check_interval) == "1.0"
    assert (config.model.seed, config.model.data.shuffle) == (7, False)


def test_a_key_in_another_letter_case_names_the_right_one(load):
    with pytest.raises(UserError, match="Did you mean 'max_steps'"):
        load("trainer.MAX_STEPS=3")
