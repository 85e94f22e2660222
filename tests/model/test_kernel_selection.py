"""A CPU's precision, and the kernels that are refused there."""

import pytest
import torch

from megatron_ptune import UserError, train
from megatron_ptune.model import kernel_selection
from tests.support.runs import make_config, make_train_step, results
from tests.support.worker import train_until


def test_transformer_engine_on_a_cpu_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="Transformer Engine"):
        make_train_step(make_config(tmp_path, tiny("gpt2"), {"model.transformer_engine": True}))


@pytest.mark.parametrize("key", ["model.use_flash_attention", "model.fused_kernels"])
def test_triton_kernels_on_a_cpu_are_refused(tiny, tmp_path, key):
    with pytest.raises(UserError, match=f"{key}: it needs a GPU"):
        make_train_step(make_config(tmp_path, tiny("gpt2"), {key: True}))


def test_cuda_graphs_on_a_cpu_are_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"model\.cuda_graphs cannot be used on a CPU"):
        make_train_step(make_config(tmp_path, tiny("gpt2"), {"model.cuda_graphs": True}))


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_trains_in_bf16_if_it_has_it(tiny, tmp_path, monkeypatch, has_bf16):
    monkeypatch.setattr(kernel_selection, "cpu_has_bf16", lambda: has_bf16)
    _, step = make_train_step(make_config(tmp_path, tiny("gpt2"), {"trainer.precision": None}))
    assert (step.runner.model.stage.runtime.dtype == torch.bfloat16) == has_bf16


def test_a_run_that_began_in_float32_goes_on_in_it(tiny, tmp_path, monkeypatch):
    changes = {"trainer.precision": None}
    whole, broken = (make_config(tmp_path / x, tiny("gpt2"), changes) for x in "ab")
    monkeypatch.setattr(kernel_selection, "cpu_has_bf16", lambda: False)
    train(whole)
    train_until(broken, 1)
    monkeypatch.setattr(kernel_selection, "cpu_has_bf16", lambda: True)
    train(broken)
    assert results(broken) == results(whole)
