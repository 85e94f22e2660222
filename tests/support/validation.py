"""Runs that decode in a validation after every step."""

import weakref
from dataclasses import dataclass, field

import pytest

from megatron_ptune import load
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.training import live_predictor
from megatron_ptune.training.train_step import TrainStep
from tests.support.runs import KIND_TASK, read_metrics

WRITING_TASK = KIND_TASK | {"validation_metric": "token_f1"}
VALIDATED = {
    "trainer.max_steps": 3,
    "trainer.val_check_interval": 1,
    "model.optim.name": "adamw",
    "model.optim.lr": 0.1,
    "exp_manager.checkpoint_callback_params.save_best_model": False,
}


@dataclass
class Seen:
    predictors: list = field(default_factory=list)
    caches: list = field(default_factory=list)
    """Weak references to the KV caches that have held tokens."""
    steps_after_a_cache: int = 0


def watch_validation(patch):
    """Returns a record that fills as a run goes. A step fails if a used KV cache is still alive."""
    seen, run = Seen(), TrainStep.run

    class Watched(Predictor):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            seen.predictors.append(self)

        def answer(self, *arguments):
            yield from super().answer(*arguments)
            if (cache := self.runner.manager.cache).capacity:
                seen.caches.append(weakref.ref(cache))

    def checked(*arguments):
        assert not any(cache() for cache in seen.caches)
        seen.steps_after_a_cache += bool(seen.caches)
        return run(*arguments)

    patch.setattr(live_predictor, "Predictor", Watched)
    patch.setattr(TrainStep, "run", checked)
    return seen


def assert_as_if_loaded(config, archive):
    """The last validation must score as the archive does in a new predictor."""
    losses, scores = (read_metrics(config, key) for key in ("val_loss", "val_token_f1"))
    assert len(set(losses)) == 3
    on_cpu = load(archive, ["trainer.accelerator=cpu", "trainer.precision=32"])
    report = on_cpu.evaluate(config["model"]["data"]["validation_ds"])
    assert (losses[-1], scores[-1]) == pytest.approx((report["loss"], report["token_f1"]), 1e-4)
