"""One optimiser step: prompts, loss, gradient, clipping and update."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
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
    loss_scale: float | None
    """The factor on the loss, which only float16 has."""
    a_rank_wants_to_stop: bool
    task_norms: Sequence[float]
    """The norms that make up `grad_norm`, each of which is clipped by itself."""
    tasks: Collection[str]
    """Those that had rows."""

    @property
    def grad_norm(self) -> float:
        """The gradient's norm before clipping."""
        return math.hypot(*self.task_norms)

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
        self._per_task = spec is not None and spec.per_task
        self._independent = {tuple(table.specs): dict(table.named_parameters())}
        """The parameters that are clipped together, by the tasks whose rows train them."""
        if self._per_task:
            self._independent = table.parameters_by_task()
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
        batch = rows if isinstance(rows, PackedBatch) else self.runner.prepare(rows)
        totals = self.measure(batch, step, wants_to_stop)
        meanwhile()
        result = self.result_of(totals, batch.divisors)
        self.update(result, lr)
        return result

    def measure(
        self, rows: PackedBatch | Sequence[Row], step: int, wants_to_stop: Callable[[], bool]
    ) -> Tensor:
        """Fills the table's gradients, and returns the `totals`.

        A prompt encoder runs once: detached copies of its output first gather the gradient.
        """
        batch = rows if isinstance(rows, PackedBatch) else self.runner.prepare(rows)
        prompts = self.table(step)
        leaves = prompts.as_leaves()
        (loss,) = self.runner.backward(batch, leaves, self.scale)
        unit = self.scale / sum(batch.divisors.values())
        self.take_gradients(prompts, leaves, {x: unit * n for x, n in batch.divisors.items()})
        return self.totals(loss, wants_to_stop())

    @property
    def scale(self) -> float:
        """The factor on the loss in the backward pass."""
        return 1.0 if self.loss_scale is None else self.loss_scale.value

    def take_gradients(
        self, prompts: BundledParts, leaves: BundledParts, weights: Mapping[str, float]
    ) -> None:
        """Fills the table's gradients from the leaves', in which each task's mean had a weight."""
        self.table.zero_grad()
        if prompts.tensors:
            gradients = self._reduced_gradients(leaves)
            total = sum(weights.values())
            own = weights if self._per_task else {}
            torch._foreach_div_(gradients, [own.get(x.task, total) for x in leaves.bundles])
            torch.autograd.backward(prompts.tensors, gradients)
            self.table.complete_gradients()

    def totals(self, loss: Tensor, wants_to_stop: bool) -> Tensor:
        """Returns the loss, how many ranks want to stop, and each task's squared gradient norm."""
        loss = loss.double()
        norms = map(self._local_squared_norm, self._independent.values())
        local = torch.stack([loss, torch.full_like(loss, wants_to_stop), *norms])
        return self.world.everyone.all_reduce_(local)

    def result_of(self, totals: Tensor, tasks: Collection[str]) -> StepResult:
        loss, stops, *squared_norms = totals.tolist()  # a step's one wait for the device
        scale = None if self.loss_scale is None else self.loss_scale.value
        return StepResult(loss, scale, stops > 0, list(map(math.sqrt, squared_norms)), tasks)

    def update(self, result: StepResult, lr: float) -> None:
        """Applies the table's gradients, if they are finite."""
        if self.loss_scale is not None:
            self.loss_scale.update(overflowed=not result.applied)
        if not result.applied or self.optimizer is None:
            return
        for (tasks, named), norm in zip(self._independent.items(), result.task_norms, strict=True):
            gradients = [x.grad for x in named.values() if x.grad is not None]
            if not any(task in result.tasks for task in tasks):
                for parameter in named.values():  # or its momentum would move it on
                    parameter.grad = None
            elif gradients and 0 < self._clip_norm < norm:
                torch._foreach_mul_(gradients, self._clip_norm / norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["relative_rate"]
        self.optimizer.step()

    def _reduced_gradients(self, leaves: BundledParts) -> list[Tensor]:
        world = self.world
        local = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves.tensors]
        total = world.data.all_reduce_(torch.cat([x.flatten() for x in local]))
        flat_gradients = total.split([x.numel() for x in local])
        for (_, _, spec), gradient in zip(leaves.bundles, flat_gradients, strict=True):
            if spec.split_dim is None and spec.tp_reduction == "mean":
                # TP ranks hold the same gradient but for rounding; the mean keeps copies equal.
                world.tensor.all_reduce_(gradient).div_(world.tensor.size)
        return [flat.view_as(x) for flat, x in zip(flat_gradients, local, strict=True)]

    def _local_squared_norm(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """This rank's part of their squared gradient norm: every entry is counted on one rank."""
        world = self.world
        counted = [torch.zeros((), device=world.device)]
        for name, parameter in parameters.items():
            is_a_copy = world.tensor.rank > 0 and self.table.split_dim(name) is None
            if world.data.rank == 0 and not is_a_copy and parameter.grad is not None:
                counted.append(parameter.grad)
        return torch.stack(torch._foreach_norm(counted, dtype=torch.float64)).square().sum()
