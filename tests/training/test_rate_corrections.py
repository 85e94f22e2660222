"""A run whose default rate is too high goes back and lowers it."""

import re

import pytest
import yaml

from megatron_ptune import Callback, PtuneError, train
from megatron_ptune.training import rate_watch
from megatron_ptune.training.plan import hyperparameters
from megatron_ptune.training.train_step import TrainStep
from tests.support.runs import LORA, make_config, read_metrics, results, run_folder

STEPS = {"trainer.max_steps": 24} | LORA


class StopAt(Callback):
    def __init__(self, step, rate_below):
        self._step, self._rate = step, rate_below

    def on_step(self, metrics):
        if metrics["step"] == self._step and metrics["lr"] < self._rate:
            raise LookupError


def final_rate(config):
    return yaml.safe_load((run_folder(config) / "config.yaml").read_text())["model"]["optim"]["lr"]


def test_it_ends_as_a_run_with_the_lower_rate_does_also_if_it_is_resumed(
    tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(hyperparameters, "_ADAPTER_RATE", 80.0)
    corrected, resumed, given = (make_config(tmp_path / x, tiny("gpt2"), STEPS) for x in "abc")
    train(corrected)
    assert "Going back to the start, with a rate of 20 in place of 80" in caplog.text
    with pytest.raises(LookupError):
        train(resumed, callbacks=[StopAt(5, 21)])
    train(resumed)
    train(given, {"model.optim.lr": final_rate(corrected)})
    assert final_rate(corrected) < 80.0
    assert results(corrected) == results(resumed) == results(given)


def test_a_users_own_rate_stays(tiny, tmp_path, caplog):
    config = make_config(tmp_path, tiny("gpt2"), STEPS | {"model.optim.lr": 80})
    with pytest.raises(PtuneError, match=r"lower model\.optim\.adapter_lr"):
        train(config)
    assert final_rate(config) == 80
    assert "Going back" not in caplog.text


def test_a_rate_that_was_not_too_high_is_taken_up_again(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hyperparameters, "_DEEP_RATES", {"adam": 0.0001})
    slow = {"model.virtual_prompt_style": "deep-prompt-tuning", "model.optim.name": "adamw"}
    train(config := make_config(tmp_path, tiny("gpt2"), {"trainer.max_steps": 20} | slow))
    assert re.findall(r"with a rate of (\S+)", caplog.text) == ["2.5e-05", "0.0001"]
    assert final_rate(config) == 0.0001
    assert read_metrics(config, "consumed_samples") == list(range(4, 81, 4))


@pytest.mark.parametrize("size", [30, float("nan")], ids=["rises", "overflows"])
def test_a_late_divergence_goes_back_to_a_checkpoint(tiny, tmp_path, monkeypatch, caplog, size):
    monkeypatch.setattr(rate_watch, "_WINDOW_STEPS", 3)
    monkeypatch.setattr(rate_watch, "_WINDOW_ROWS", 1)
    measure = TrainStep.measure

    def diverging(self, rows, step, *rest):
        totals = measure(self, rows, step, *rest)
        totals[0] *= size if step > 12 and self.peak_lr == 0.003 else 1
        return totals

    monkeypatch.setattr(TrainStep, "measure", diverging)
    changes = {
        "trainer.max_steps": 18,
        "trainer.val_check_interval": 3,
        "trainer.max_skipped_steps": 2,
    }
    changes["exp_manager.checkpoint_callback_params.save_top_k"] = -1
    train(config := make_config(tmp_path, tiny("gpt2"), LORA | changes))
    back = 9 if size == 30 else 6
    assert f"Going back to step {back}, with a rate of 0.00075 in place of 0.003" in caplog.text
    rates = read_metrics(config, "lr")
    assert len(rates) == 18
    assert rates[back] < rates[back - 1] / 4


def test_steps_that_never_were_finite_are_not_blamed_on_the_rate(tiny, tmp_path, monkeypatch):
    measure = TrainStep.measure
    monkeypatch.setattr(TrainStep, "measure", lambda *x: measure(*x) * float("nan"))
    config = make_config(tmp_path, tiny("gpt2"), STEPS)
    with pytest.raises(PtuneError, match="10 steps in a row"):
        train(config)
    assert final_rate(config) == 0.003
