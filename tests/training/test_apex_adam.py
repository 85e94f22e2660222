"""What can be checked of Apex where it cannot run."""

import sys
from types import SimpleNamespace

import torch

from megatron_ptune.training.optim.factory import apex_adam


class CountsAsApexDoes(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas, weight_decay, adam_w_mode):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1


def test_apexs_step_count_goes_to_and_from_a_checkpoint(monkeypatch):
    parameter, settings = torch.zeros(2), {"lr": 1.0, "betas": (0.9, 0.9), "weight_decay": 0.0}
    groups = [{"params": [parameter, torch.zeros(0)]}, {"params": [torch.zeros(0)]}]
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    assert apex_adam(groups, settings) is None
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=CountsAsApexDoes))
    optimizer = apex_adam(groups, settings)
    assert [len(group["params"]) for group in optimizer.param_groups] == [1]  # none is empty
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": torch.tensor(7.0)}}})
    optimizer.step()
    assert optimizer.state[parameter]["step"] == 8
