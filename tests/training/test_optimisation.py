import copy

import pytest
import torch
import transformers

from benchmarks.peer import padded_batch, with_prompt
from megatron_ptune.config.optimizer import OptimizerConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.training.optim.loss_scale import LossScale
from megatron_ptune.training.optim.lr_schedule import learning_rate
from tests.support.models import load_reference
from tests.support.runs import held_weights, make_config, make_train_step, relative_error, vectors_of


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_steps_equal_peft_with_adamw_and_clipping(tiny, tmp_path, name):
    changes = {
        "trainer.gradient_clip_val": 0.01,
        "model.micro_batch_size": 3,
        "model.optim": {"weight_decay": 0.1, "betas": [0.8, 0.9]},
    }
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes))
    peer, prompt = with_prompt(load_reference(tiny(name)), vectors_of(train_step.table)["kind"])
    optimizer = torch.optim.AdamW([prompt], lr=0.02, betas=(0.8, 0.9), weight_decay=0.1)
    for step in range(4):
        rows = plan.data.training.rows[step : 2 * step + 4]
        result = train_step.step(rows, step + 1, lr=0.02)
        optimizer.zero_grad()
        peer(**padded_batch(rows)).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([prompt], 0.01)
        optimizer.step()
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-4)
        assert result.grad_norm > 0.01
    assert relative_error(vectors_of(train_step.table)["kind"], prompt) < 1e-4


def test_adafactor_equals_transformers(tiny, tmp_path):
    changes = {
        "model.virtual_prompt_style": "p-tuning",
        "model.optim": {"name": "adafactor", "lr": 0.01, "weight_decay": 0.1},
    }
    _, train_step = make_train_step(make_config(tmp_path, tiny("gpt2"), changes))
    ours = list(train_step.table.parameters())
    theirs = copy.deepcopy(ours)
    reference = transformers.Adafactor(
        theirs, lr=0.01, weight_decay=0.1, relative_step=False, scale_parameter=False
    )
    generator = torch.Generator().manual_seed(0)
    for step in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = 3**step * torch.randn(own.shape, generator=generator)
            other.grad = own.grad.clone()
        train_step.optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant"}, [1, 2, 3, 3, 3, 3]),
        ({"name": "linear"}, [1, 2, 3, 2.25, 1.5, 0.75]),
        ({"name": "cosine", "min_lr": 1, "constant_steps": 1}, [1, 2, 3, 2.5, 1.5, 1]),
    ],
)
def test_schedules(schedule, expected):
    optim = OptimizerConfig(lr=3, sched=schedule | {"warmup_steps": 2})
    assert [learning_rate(optim, done, 6) for done in range(6)] == pytest.approx(expected)


def test_the_loss_scale_falls_on_overflow_and_grows_back():
    model = ModelConfig(language_model_path="x", hysteresis=2, native_amp_growth_interval=2)
    scale, values = LossScale(8), []
    for overflowed in (True, True, True, False, False, True):
        scale.update(model, overflowed=overflowed)
        values.append(scale.value)
    assert values == [8, 4, 2, 2, 4, 4]


def test_an_overflowing_float16_step_is_skipped_and_a_later_one_is_unscaled(tiny, tmp_path):
    changes = {"trainer.precision": 16, "model.native_amp_init_scale": 2.0**24}
    plan, train_step = make_train_step(make_config(tmp_path, tiny("gpt2"), changes))
    start = vectors_of(train_step.table)["kind"]
    while (result := train_step.step(plan.data.training.rows, 1, lr=0.1)).scale_was_too_high:
        assert torch.equal(vectors_of(train_step.table)["kind"], start)
    assert result.applied
    assert 1 < result.loss_scale < 2**24
    _, exact = make_train_step(make_config(tmp_path, tiny("gpt2")))
    expected = exact.step(plan.data.training.rows, 1, lr=0.1)
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=0.01)


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_training_changes_nothing_but_the_prompts(tiny, tmp_path, name):
    changes = {"model.optim.weight_decay": 0.1}
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes))
    weights = held_weights(train_step.runner.model.stage)
    before, prompt = copy.deepcopy(weights), vectors_of(train_step.table)["kind"]
    for step in (1, 2):
        train_step.step(plan.data.training.rows, step, lr=0.1)
    assert all(map(torch.equal, weights, before))
    assert all(weight.grad is None for weight in weights)
    assert not torch.equal(vectors_of(train_step.table)["kind"], prompt)
