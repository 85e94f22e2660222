"""The optimiser that the config names. All AdamWs keep the same state, so they can take turns."""

from typing import Any

import torch

from megatron_ptune.config.optimizer import OptimizerConfig
from megatron_ptune.parallel.world import World
from megatron_ptune.prompts.table import PromptTable
from megatron_ptune.specs.prompt import MODULES
from megatron_ptune.training.optim.adafactor import Adafactor
from megatron_ptune.training.optim.muon import Muon


def build_optimizer(
    optim: OptimizerConfig, table: PromptTable, world: World
) -> torch.optim.Optimizer:
    assert optim.lr is not None
    by_rate: dict[float, list[torch.nn.Parameter]] = {}
    for name, parameter in table.named_parameters():
        rate = optim.module_lr if name.rpartition(".")[2] in MODULES else None
        by_rate.setdefault((rate or optim.lr) / optim.lr, []).append(parameter)
    groups = [{"params": own, "relative_rate": rate} for rate, own in by_rate.items()]
    if optim.name == "muon":
        assert optim.momentum is not None
        return Muon(groups, optim.lr, optim.momentum, optim.weight_decay)
    if optim.name == "adafactor":
        split_dims = {tensor: table.split_dim(name) for name, tensor in table.named_parameters()}
        return Adafactor(groups, split_dims, world.tensor, optim.lr, optim.weight_decay)
    settings: dict[str, Any] = optim.model_dump(include={"lr", "betas", "weight_decay"})
    on_gpu = world.device.type == "cuda"
    if optim.name == "fused_adam" and on_gpu and (apex := apex_adam(groups, settings)):
        return apex
    return torch.optim.AdamW(groups, fused=on_gpu or None, **settings)


def apex_adam(parameters: Any, settings: dict[str, Any]) -> torch.optim.Optimizer | None:
    """None without NVIDIA's Apex and its CUDA extensions."""
    try:
        from apex.optimizers import FusedAdam

        optimizer = FusedAdam(parameters, adam_w_mode=True, **settings)
    except (ImportError, RuntimeError):
        return None
    optimizer.register_step_post_hook(_count_for_each_parameter)
    optimizer.register_load_state_dict_post_hook(_count_for_each_group)
    return optimizer


def _count_for_each_parameter(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Apex counts steps in a group, and a checkpoint beside each parameter."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter]["step"] = torch.tensor(float(group["step"]))


def _count_for_each_group(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group["step"] = int(optimizer.state[group["params"][0]].get("step", 0))
