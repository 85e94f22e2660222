"""A GPU's step without a GPU: on tensors that have no values, and with kernels that do not run."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.distributed._tools import fake_collectives  # noqa: F401 (collectives on meta tensors)

from megatron_ptune.model.loading.fingerprint import Fingerprint
from megatron_ptune.model.loading.weight_loading import load_stage
from megatron_ptune.model.prompts.table import PromptTable
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.training.train_step import TrainStep
from tests.support.runs import make_train_step


@contextmanager
def launches_replaced(launch):
    """`launch(kernel, grid, arguments, options)` is called in place of every Triton kernel."""
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface

    def with_grid(kernel, grid):
        return lambda *arguments, **options: launch(kernel, grid, arguments, options)

    with patch.object(interface, "__getitem__", with_grid):
        yield


def step_on_meta_device(config, *, fused):
    """The training rows, and a step whose stage and prompts are on the meta device."""
    plan, real = make_train_step(config)
    runtime = real.runner.model.stage.runtime
    world = replace(runtime.world, device=torch.device("meta"))
    runtime = replace(runtime, world=world)
    if fused:
        kernels = pytest.importorskip("megatron_ptune.kernels.fused")
        runtime = replace(runtime, kernels=kernels.FUSED, attention=[kernels.TritonAttention])
    backbone, layers = plan.backbone, plan.placement.stages[0]
    with patch.object(Fingerprint, "add"):  # which would read the weights on the device
        stage, _ = load_stage(backbone.pretrained, backbone.architecture, layers, runtime)
    hyperparameters, _ = plan.hyperparameters.at(1.0)
    with torch.no_grad():
        parts, encoder = real.table(step=1), hyperparameters.encoder
        table = PromptTable(
            parts, real.table.specs, encoder, plan.prompts.seed, stage.head_split, world
        )
    runner = BatchRunner(replace(real.runner.model, stage=stage), plan.prompts.tasks)
    return plan.data.training.rows, TrainStep(table, runner, hyperparameters.optimizer, None)
