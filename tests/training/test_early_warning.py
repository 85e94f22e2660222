import re

import pytest

from megatron_ptune import load, train
from tests.support.runs import DEEP, DEEP_LORA, make_config, records
from tests.support.teachers import taught_config

TWENTY_STEPS = {"trainer.max_steps": 20}
STANDSTILL = {"model.optim.name": "adamw", "model.optim.lr": 4e-9}
WARNING = r"After 20 steps, the loss of 'kind' is (\S+): still above the untuned model's (\S+) on"


def test_a_sound_run_gets_no_warning(tiny, tmp_path, caplog):
    train(make_config(tmp_path, tiny("gpt2"), TWENTY_STEPS | DEEP))
    assert "untuned" not in caplog.text


def test_a_loss_above_the_untuned_models_is_reported(tiny, tmp_path, caplog):
    tuned = train(make_config(tmp_path / "a", tiny("gpt2"), TWENTY_STEPS | DEEP | STANDSTILL))
    bare = train(
        make_config(tmp_path / "b", tiny("gpt2"), {"model.virtual_prompt_style": "no-prompts"})
    )
    expected = [load(archive).evaluate(records(11))["loss"] for archive in (tuned, bare)]
    found = re.search(WARNING, caplog.text)
    assert list(map(float, found.groups())) == pytest.approx(expected, abs=1e-3)
    assert "Try model.optim.lr=1e-09 with model.optim.name=adamw" in caplog.text


def test_a_distilled_prompt_is_held_against_no_prompt(tiny, tmp_path, caplog):
    wild = {"model.optim.name": "adamw", "model.optim.lr": 4000}
    train(taught_config(tmp_path, tiny("gpt2"), TWENTY_STEPS | DEEP | wild))
    assert re.search(WARNING, caplog.text)


def test_the_advice_for_an_adapter_names_its_own_rate(tiny, tmp_path, caplog):
    changes = DEEP_LORA | STANDSTILL | {"model.optim.adapter_lr": 8e-9}
    train(make_config(tmp_path, tiny("gpt2"), TWENTY_STEPS | changes))
    assert "Try model.optim.adapter_lr=2e-09" in caplog.text
