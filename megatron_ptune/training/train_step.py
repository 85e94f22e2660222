"""One optimiser step: prompts, loss, gradient, clipping and update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.config.schema import Config
from megatron_ptune.data.rows import Row
from megatron_ptune.objectives.base import Objective
from megatron_ptune.parallel.world import World
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.prompts.table import PromptTable
from megatron_ptune.specs.prompt import split_dim
from megatron_ptune.training.optim.factory import build_optimizer
from megatron_ptune.training.optim.loss_scale import LossScale


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    """Before clipping."""
    loss_scale: float
    a_rank_wants_to_stop: bool

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def scale_was_too_high(self) -> bool:
        """Overflow of this kind is how the loss scale finds its level, and is no fault."""
        return math.isfinite(self.loss) and not self.applied and self.loss_scale > 1


class TrainStep:
    def __init__(
        self, config: Config, table: PromptTable, objective: Objective, world: World
    ) -> None:
        self.table, self.objective = table, objective
        self._config, self._world = config, world
        self.wants_to_stop: Callable[[], bool] = lambda: False
        self._scales_loss = config.trainer.precision == "16"
        self.loss_scale = LossScale(config.model.native_amp_init_scale if self._scales_loss else 1)
        trains = bool(list(table.parameters()))
        self.optimizer = build_optimizer(config.model.optim, table, world) if trains else None

    def step(self, rows: Sequence[Row], step: int, lr: float) -> StepResult:
        """Update the prompts, unless the loss or the gradient is not finite on some rank."""
        loss, square, stops = self.measure(rows, step).tolist()  # a step's one wait for the device
        result = StepResult(loss, math.sqrt(square), self.loss_scale.value, stops > 0)
        if self._scales_loss:
            self.loss_scale.update(self._config.model, overflowed=not result.applied)
        if result.applied and self.optimizer is not None:
            limit = self._config.trainer.gradient_clip_val
            if limit and limit < result.grad_norm:
                for parameter in self.table.parameters():
                    assert parameter.grad is not None
                    parameter.grad *= limit / result.grad_norm
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["relative_rate"]
            self.optimizer.step()
        return result

    def measure(self, rows: Sequence[Row], step: int) -> Tensor:
        """Over all ranks: the loss, the gradient's squared norm, and how many want to stop."""
        loss, square = self._backward(rows, step), self._own_square()
        stops = torch.full_like(square, self.wants_to_stop())
        return self._world.everyone.all_reduce_(torch.stack([loss, square, stops]))

    def _backward(self, rows: Sequence[Row], step: int) -> Tensor:
        """The encoder runs once: its output gathers every microbatch's gradient first."""
        scale, micro_rows = self.loss_scale.value, self._config.model.micro_batch_size
        assert micro_rows is not None
        self.table.zero_grad()
        prompts = self.table(step)
        gathering = {
            task: {name: x.detach().requires_grad_() for name, x in own.items()}
            for task, own in prompts.items()
        }
        loss = self.objective.backward(rows, gathering, micro_rows, scale)
        if outputs := [x for own in prompts.values() for x in own.values()]:
            torch.autograd.backward(outputs, self._over_ranks(gathering, 1 / scale))
        return loss.double()

    def _over_ranks(self, gathering: Parts, factor: float) -> list[Tensor]:
        world = self._world
        named = [item for own in gathering.values() for item in own.items()]
        parts = [torch.zeros_like(x) if x.grad is None else x.grad for _, x in named]
        total = world.data.all_reduce_(torch.cat([part.flatten() for part in parts])) * factor
        gradients = []
        for (name, x), own in zip(named, total.split([x.numel() for x in parts]), strict=True):
            if split_dim(name) is None:
                # TP ranks hold the same gradient but for rounding; the mean keeps copies equal.
                world.tensor.all_reduce_(own).div_(world.tensor.size)
            gradients.append(own.view_as(x))
        return gradients

    def _own_square(self) -> Tensor:
        """This rank's part of the squared gradient norm: every entry is counted on one rank."""
        world = self._world
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for name, parameter in self.table.named_parameters():
            is_a_copy = world.tensor.rank > 0 and self.table.split_dim(name) is None
            if world.data.rank == 0 and not is_a_copy:
                total += torch.linalg.vector_norm(parameter.grad, dtype=torch.float64) ** 2
        return total
