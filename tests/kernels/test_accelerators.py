"""What can be checked of Transformer Engine and Apex where neither can run."""

import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_ptune import UserError, train
from megatron_ptune.parallel.failures import Failure
from megatron_ptune.training.optim.factory import apex_adam
from tests.support.runs import make_config


@pytest.mark.parametrize("key", ["transformer_engine", "fp8"])
def test_transformer_engine_on_a_cpu_is_refused(tiny, tmp_path, key):
    with pytest.raises(UserError, match="Transformer Engine"):
        train(make_config(tmp_path, tiny("gpt2"), {f"model.{key}": True}))


def test_flash_attention_on_a_cpu_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"model\.use_flash_attention: it needs"):
        train(make_config(tmp_path, tiny("gpt2"), {"model.use_flash_attention": True}))


def test_cuda_graphs_on_a_cpu_are_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"model\.cuda_graphs cannot be used on a CPU"):
        train(make_config(tmp_path, tiny("gpt2"), {"model.cuda_graphs": True}))


class CountsAsApexDoes(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas, weight_decay, adam_w_mode):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1


def test_apexs_step_count_goes_to_and_from_a_checkpoint(monkeypatch):
    parameter, settings = torch.zeros(2), {"lr": 1.0, "betas": (0.9, 0.9), "weight_decay": 0.0}
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    assert apex_adam([parameter], settings) is None
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=CountsAsApexDoes))
    optimizer = apex_adam([parameter], settings)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": torch.tensor(7.0)}}})
    optimizer.step()
    assert optimizer.state[parameter]["step"] == 8


def test_running_out_of_memory_names_the_settings_to_change():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (on_cpu.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")):
        message = Failure.of(error).message
        assert "model.micro_batch_size" in message
        assert "Traceback" not in message
