"""The optimiser that the config names. All AdamWs keep the same state, so they can take turns."""

from collections import defaultdict
from typing import Any

import torch

from megatron_ptune.config.specs.hyperparameters import OptimizerSpec
from megatron_ptune.model.prompts.table import PromptTable
from megatron_ptune.parallel.world import World
from megatron_ptune.training.optim.adafactor import Adafactor
from megatron_ptune.training.optim.muon import Muon


def build_optimizer(spec: OptimizerSpec, table: PromptTable, world: World) -> torch.optim.Optimizer:
    """Returns the optimiser of a table's parameters, with a group for each learning rate."""
    rates = {"prompt": spec.lr, "module": spec.module_lr, "adapter": spec.adapter_lr}
    by_rate = defaultdict(list)
    for name, parameter in table.named_parameters():
        by_rate[rates[table.rate_group(name)] / spec.lr].append(parameter)
    groups = [{"params": members, "relative_rate": rate} for rate, members in by_rate.items()]
    if spec.name == "muon":
        return Muon(groups, spec.lr, spec.momentum, spec.weight_decay)
    if spec.name == "adafactor":
        split_dims = {tensor: table.split_dim(name) for name, tensor in table.named_parameters()}
        return Adafactor(groups, split_dims, world.tensor, spec.lr, spec.weight_decay)
    settings: dict[str, Any] = {
        "lr": spec.lr,
        "betas": spec.betas,
        "weight_decay": spec.weight_decay,
    }
    on_gpu = world.device.type == "cuda"
    apex = apex_adam(groups, settings) if spec.name == "fused_adam" and on_gpu else None
    fused = world.device.type in ("cuda", "cpu")  # an adapter has hundreds of small parameters
    return apex or torch.optim.AdamW(groups, fused=fused, **settings)


def apex_adam(
    groups: list[dict[str, Any]], settings: dict[str, Any]
) -> torch.optim.Optimizer | None:
    """Returns Apex's FusedAdam, or None without Apex and its CUDA extensions."""
    # Apex drops a group's pending updates if its last tensor is empty, as a linear probe's is.
    groups = [group | {"params": [x for x in group["params"] if x.numel()]} for group in groups]
    groups = [group for group in groups if group["params"]]
    try:
        from apex.optimizers import FusedAdam

        optimizer = FusedAdam(groups, adam_w_mode=True, **settings)
    except (ImportError, RuntimeError):
        return None
    optimizer.register_step_post_hook(_count_for_each_parameter)
    optimizer.register_load_state_dict_post_hook(_count_for_each_group)
    return optimizer


def _count_for_each_parameter(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Apex counts steps in a group, and a checkpoint beside each parameter."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                optimizer.state[parameter]["step"] = torch.tensor(float(group["step"]))


def _count_for_each_group(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group["step"] = max(int(optimizer.state[x].get("step", 0)) for x in group["params"])
