"""Whole backbones on the Triton kernels, and the trial that comes before."""

import sys
from dataclasses import replace

import pytest
import torch

from megatron_ptune import load, train
from megatron_ptune.kernels.agreement import DisagreementError
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.layer_kernels import PLAIN
from megatron_ptune.kernels.trial import KernelTrial
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.parallel.group import Group
from tests.support.devices import FUSED_SETTINGS, GPUS, TRITON_DEVICE, runs_triton
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    loss_and_gradient,
    make_config,
    make_train_step,
    records,
    relative_error,
)
from tests.support.suites import nightly

fused = pytest.importorskip("megatron_ptune.kernels.fused")
pytestmark = runs_triton

ACCELERATOR = "gpu" if GPUS else "cpu"
SETTINGS = FUSED_SETTINGS | {"trainer.accelerator": ACCELERATOR, "model.cuda_graphs": False}


def runtime_of(config):
    return make_train_step(config)[1].runner.model.stage.runtime


@pytest.mark.parametrize(
    ("name", "changes", "tasks"),
    [
        ("qwen3", DEEP, DEEP_TASKS),
        ("flan-t5", DEEP, DEEP_TASKS),
        *nightly(
            ("gpt2", {}, [KIND_TASK, ECHO_TASK | {"answer_only_loss": False}]),
            (
                "mistral",
                DEEP | {"model.activations_checkpoint_granularity": "selective"},
                DEEP_TASKS,
            ),
            ("bert", {}, READING_TASKS),
        ),
    ],
)
def test_training_equals_the_plain_path(tiny, tmp_path, name, changes, tasks):
    plan, plain = make_train_step(make_config(tmp_path, tiny(f"slim-{name}"), changes, tasks))
    loss, gradient = loss_and_gradient(plain, plan.data.training.rows[:3])
    _, train_step = make_train_step(
        make_config(tmp_path, tiny(f"slim-{name}"), changes | SETTINGS, tasks)
    )
    runtime = train_step.runner.model.stage.runtime
    assert (runtime.kernels, runtime.attention) == (fused.FUSED, [fused.TritonAttention])
    fused_loss, fused_gradient = loss_and_gradient(train_step, plan.data.training.rows[:3])
    assert fused_loss == pytest.approx(loss, rel=1e-5)
    assert relative_error(fused_gradient.cpu(), gradient) < 1e-4


@pytest.mark.parametrize("name", ["slim-mistral", *nightly("slim-t5")])
def test_decoding_equals_the_plain_path(tiny, tmp_path, name):
    # Deep prompts, since the rows are longer than a shallow one reaches through slim windows.
    archive = train(make_config(tmp_path, tiny(name), DEEP, DEEP_TASKS))
    rows = records(4, ["kind", "echo"])
    options = {"max_batch_size": 3, "compute_logprob": True, "tokens_to_generate": 3}
    common = ["model.task_templates.0.choices=[fruit, animal, tool]", "trainer.precision=32"]
    plain = load(archive, [*common, "trainer.accelerator=cpu"]).generate(rows, **options)
    overrides = [f"{key}=true" for key in FUSED_SETTINGS] + [f"trainer.accelerator={ACCELERATOR}"]
    for flashes in (True, False):
        model = load(archive, [*common, *overrides, f"inference.enable_flash_decode={flashes}"])
        assert bool(model.predictor.model.stage.runtime.attention) == flashes
        answers = model.generate(rows, **options)
        for ours, expected in zip(answers, plain, strict=True):
            assert ours.text == expected.text
            assert ours.logprobs == pytest.approx(expected.logprobs, rel=1e-4)


def test_attention_with_a_wrong_gradient_falls_back(tiny, tmp_path, monkeypatch, caplog):
    backward = fused.TritonAttention.backward

    def wrong(*arguments):
        for_queries, for_keys = backward(*arguments)
        return for_queries, 0.9 * for_keys

    monkeypatch.setattr(fused.TritonAttention, "backward", wrong)
    runtime = runtime_of(make_config(tmp_path, tiny("slim-gpt2"), SETTINGS))
    assert (runtime.kernels, runtime.attention) == (fused.FUSED, [])
    assert "model.use_flash_attention is off" in caplog.text
    assert "attention gave another result" in caplog.text


@pytest.mark.parametrize("kernel", ["add_norm", "split_heads", "activate", "cross_entropy"])
def test_each_wrong_layer_kernel_falls_back(tiny, tmp_path, monkeypatch, caplog, kernel):
    def wrong(first, *rest):
        return getattr(PLAIN, kernel)(1.2 * first, *rest)

    monkeypatch.setattr(fused, "FUSED", replace(PLAIN, **{kernel: wrong}))
    settings = SETTINGS | DEEP | {"model.use_flash_attention": False}
    config = make_config(tmp_path, tiny("slim-mistral"), settings, DEEP_TASKS)
    assert runtime_of(config).kernels is PLAIN
    assert "model.fused_kernels is off" in caplog.text


def test_a_loss_without_its_softmax_fails_the_trial():
    def wrong(products, labels, shard):
        losses, gradients = PLAIN.cross_entropy(products, labels, shard)
        return losses, gradients.clamp(max=0)

    trial = KernelTrial(TRITON_DEVICE, torch.float32)
    with pytest.raises(DisagreementError):
        trial.loss(replace(PLAIN, cross_entropy=wrong), LogitShard(32_000, 32_000, Group.alone()))


@pytest.mark.parametrize("activation", ["silu", *nightly("gelu", "relu_squared")])
def test_right_kernels_pass_the_trial_in_half_precision(tiny, activation):
    layer = open_backbone(str(tiny("mistral"))).architecture.layers[0]
    layer = replace(layer, mlp=replace(layer.mlp, activation=activation, size=4096))

    def rounding_once(inputs, activation, gated, dtype):
        return PLAIN.activate(inputs.float(), activation, gated, torch.float32).to(dtype)

    def rounding_twice(inputs, activation, gated, dtype):
        gates, values = inputs.chunk(2, dim=1)
        return PLAIN.activate(gates, activation, False, dtype) * values

    for kernel in (rounding_once, rounding_twice):
        KernelTrial(TRITON_DEVICE, torch.bfloat16).layer(replace(PLAIN, activate=kernel), layer, 24)


def test_noise_of_another_distribution_fails_the_trial():
    trial = KernelTrial(TRITON_DEVICE, torch.float32)
    trial.sampling(fused.FUSED, 5000)
    with pytest.raises(DisagreementError):
        trial.sampling(replace(PLAIN, race_times=lambda *x: PLAIN.race_times(*x).sqrt()), 5000)


def test_without_triton_a_run_falls_back(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, fused.__name__, None)
    runtime = runtime_of(make_config(tmp_path, tiny("slim-gpt2"), SETTINGS))
    assert (runtime.kernels, runtime.attention) == (PLAIN, [])
    assert caplog.text.count("ModuleNotFoundError") == 2
