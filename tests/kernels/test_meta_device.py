"""A step on the meta device, which has no values: what only a GPU would otherwise show."""

import math
from dataclasses import replace

import pytest
import torch
from torch.distributed._tools import fake_collectives  # noqa: F401 (collectives on meta tensors)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ptune.backbones import graph_runner
from megatron_ptune.backbones.weight_loading import load_stage
from megatron_ptune.objectives.batch_runner import BatchRunner
from megatron_ptune.parallel.microbatches import reconfigured_microbatches
from megatron_ptune.planning.scales import choose_hyperparameters
from megatron_ptune.prompts.table import PromptTable
from megatron_ptune.training.train_step import TrainStep
from tests.support.runs import DEEP, TPMLP, make_config, make_train_step

COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class OneDevice(TorchDispatchMode):
    """Fails an operation that mixes devices, as CUDA would. Reading a value fails by itself."""

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        tensors = [x for x in tree_leaves((arguments, options)) if torch.is_tensor(x) and x.ndim]
        assert operation in COPIES or len({x.device for x in tensors}) <= 1, operation
        return operation(*arguments, **(options or {}))


def test_the_mode_catches_both_faults():
    on_meta = torch.ones(3, device="meta")
    with OneDevice():
        with pytest.raises(AssertionError):
            on_meta[torch.tensor([0])]
        with pytest.raises(RuntimeError, match="meta"):
            on_meta.sum().item()


@pytest.mark.parametrize("form", ["padded", "flash", "static"])
@pytest.mark.parametrize(
    ("name", "changes"), [("gpt2", TPMLP), ("qwen3", DEEP), ("mistral", {}), ("flan-t5", DEEP)]
)
def test_a_step_stays_on_its_device_and_reads_nothing(
    tiny, tmp_path, name, changes, form, monkeypatch
):
    changes = changes | {"trainer.precision": "bf16", "model.micro_batch_size": 4}
    plan, real = make_train_step(make_config(tmp_path, tiny(name), changes))
    runtime = real.runner.model.stage.runtime
    world = replace(runtime.world, device=torch.device("meta"))
    stage, _ = load_stage(
        plan.backbone.pretrained,
        plan.backbone.architecture,
        plan.placement.stages[0],
        replace(runtime, world=world, flash=form == "flash"),
    )
    model = replace(real.runner.model, stage=stage)
    if form == "static":
        monkeypatch.setattr(graph_runner, "Graph", lambda function, _: function)
        model = replace(model, graph_runner=graph_runner.CudaGraphRunner(stage, math.inf))
    hyperparameters = choose_hyperparameters(plan, 1.0)
    with torch.no_grad():
        table = PromptTable(real.table(step=1), hyperparameters.encoder, plan.prompts.seed, world)
    runner = BatchRunner(model, plan.prompts.tasks)
    train_step = TrainStep(table, runner, hyperparameters.optimizer, None)
    rows = plan.data.training.rows
    with reconfigured_microbatches(world, len(rows), 4), OneDevice():
        totals = train_step.measure(rows, step=1, wants_to_stop=lambda: False)
        train_step.optimizer.step()
    assert totals.is_meta
    assert all(parameter.grad.is_meta for parameter in table.parameters())
