"""One optimiser step: prompts, loss, gradient, clipping and update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.config.specs.hyperparameters import OptimizerSpec
from megatron_ptune.data.rows import Row
from megatron_ptune.model.prompts.bundles import BundledParts
from megatron_ptune.model.prompts.table import PromptTable
from megatron_ptune.tasks.batch_runner import BatchRunner, PackedBatch
from megatron_ptune.training.optim.factory import build_optimizer
from megatron_ptune.training.optim.loss_scale import LossScale


@dataclass(frozen=True)
class StepResult:
    """What one step measured. It is the same on every rank."""

    loss: float
    grad_norm: float
    """The gradient's norm before clipping."""
    loss_scale: float | None
    """The factor on the loss, which only float16 has."""
    a_rank_wants_to_stop: bool

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def scale_was_too_high(self) -> bool:
        """Whether only the scaled gradient overflowed, which is how the scale finds its level."""
        return math.isfinite(self.loss) and not self.applied and (self.loss_scale or 1) > 1


class TrainStep:
    """Updates the prompts from one global batch. Without a `spec` the table is empty."""

    def __init__(
        self,
        table: PromptTable,
        runner: BatchRunner,
        spec: OptimizerSpec | None,
        loss_scale: LossScale | None,
    ) -> None:
        self.table, self.runner, self.loss_scale = table, runner, loss_scale
        self.world = runner.model.world
        self.peak_lr, self._clip_norm = (0.0, 0.0) if spec is None else (spec.lr, spec.clip_norm)
        groups = {x.rate_group for specs in table.specs.values() for x in specs.values()}
        self.adapter_lr = spec.adapter_lr if spec is not None and "adapter" in groups else None
        """The adapters' peak rate, if there are any."""
        self.optimizer = None
        """The optimiser, or None on a stage that has nothing to train."""
        if spec is not None and list(table.parameters()):
            self.optimizer = build_optimizer(spec, table, self.world)

    def run(
        self,
        rows: PackedBatch | Sequence[Row],
        step: int,
        lr: float,
        wants_to_stop: Callable[[], bool] = lambda: False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Update the prompts, unless the loss or the gradient is not finite on some rank.

        `meanwhile` is called once the passes are launched, and so while a GPU computes them.
        """
        totals = self.measure(rows, step, wants_to_stop)
        meanwhile()
        loss, squared_norm, stops = totals.tolist()  # a step's one wait for the device
        scale = None if self.loss_scale is None else self.loss_scale.value
        result = StepResult(loss, math.sqrt(squared_norm), scale, stops > 0)
        if self.loss_scale is not None:
            self.loss_scale.update(overflowed=not result.applied)
        if result.applied and self.optimizer is not None:
            self._clip(result.grad_norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["relative_rate"]
            self.optimizer.step()
        return result

    def measure(
        self, rows: PackedBatch | Sequence[Row], step: int, wants_to_stop: Callable[[], bool]
    ) -> Tensor:
        """Returns the loss, the gradient's squared norm, and how many ranks want to stop."""
        loss = self._backward(rows, step).double()
        squared_norm = self._local_squared_norm()
        stops = torch.full_like(squared_norm, wants_to_stop())
        return self.world.everyone.all_reduce_(torch.stack([loss, squared_norm, stops]))

    def _backward(self, rows: PackedBatch | Sequence[Row], step: int) -> Tensor:
        """Fills the table's gradients, and returns this rank's part of the loss.

        A prompt encoder runs once: detached copies of its output first gather the gradient.
        """
        scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        self.table.zero_grad()
        prompts = self.table(step)
        leaves = prompts.as_leaves()
        loss = self.runner.backward(rows, leaves, scale)
        if prompts.tensors:
            torch.autograd.backward(prompts.tensors, self._reduced_gradients(leaves, 1 / scale))
            self.table.complete_gradients()
        return loss

    def _reduced_gradients(self, leaves: BundledParts, factor: float) -> list[Tensor]:
        world = self.world
        local = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves.tensors]
        total = world.data.all_reduce_(torch.cat([x.flatten() for x in local])) * factor
        flat_gradients = total.split([x.numel() for x in local])
        for (_, _, spec), gradient in zip(leaves.bundles, flat_gradients, strict=True):
            if spec.split_dim is None and spec.tp_reduction == "mean":
                # TP ranks hold the same gradient but for rounding; the mean keeps copies equal.
                world.tensor.all_reduce_(gradient).div_(world.tensor.size)
        return [flat.view_as(x) for flat, x in zip(flat_gradients, local, strict=True)]

    def _local_squared_norm(self) -> Tensor:
        """This rank's part of the squared gradient norm: every entry is counted on one rank."""
        world = self.world
        counted = [torch.zeros((), device=world.device)]
        for name, parameter in self.table.named_parameters():
            is_a_copy = world.tensor.rank > 0 and self.table.split_dim(name) is None
            if world.data.rank == 0 and not is_a_copy and parameter.grad is not None:
                counted.append(parameter.grad)
        return torch.stack(torch._foreach_norm(counted, dtype=torch.float64)).square().sum()

    def _clip(self, grad_norm: float) -> None:
        if 0 < self._clip_norm < grad_norm:
            gradients = [x.grad for x in self.table.parameters() if x.grad is not None]
            torch._foreach_mul_(gradients, self._clip_norm / grad_norm)
