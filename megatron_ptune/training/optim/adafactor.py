"""Adafactor (Shazeer and Stern, 2018) for parameters that may be split over TP."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ptune.parallel.group import Group

_DECAY_EXPONENT = -0.8
_EPSILON = 1e-30


class Adafactor(torch.optim.Optimizer):
    """Adafactor with a given rate, no momentum, and updates clipped to an RMS of one.

    A matrix's row and column statistics cover the whole matrix, and every rank holds them whole.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        split_dims: Mapping[nn.Parameter, int | None],
        group: Group,
        lr: float,
        weight_decay: float,
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._split_dims, self._group = split_dims, group

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for settings in self.param_groups:
            for parameter in settings["params"]:
                # A linear probe's prompt is empty.
                if parameter.numel() and parameter.grad is not None:
                    self._update(parameter, settings["lr"], settings["weight_decay"])

    def _update(self, parameter: nn.Parameter, lr: float, weight_decay: float) -> None:
        split_dim = self._split_dims[parameter]
        assert parameter.grad is not None
        update = parameter.grad * self._inverse_scale(parameter, split_dim)
        mean_square = update.square().mean()
        if split_dim is not None:
            mean_square = self._group.all_reduce_(mean_square) / self._group.size
        update /= mean_square.sqrt().clamp(min=1)
        parameter.mul_(1 - lr * weight_decay)
        parameter.sub_(update, alpha=lr)

    def _inverse_scale(self, parameter: nn.Parameter, split_dim: int | None) -> Tensor:
        """One over the root of the running mean of squared gradients, after updating it."""
        assert parameter.grad is not None
        state = self.state[parameter]
        state["step"] = state.get("step", torch.zeros(())) + 1
        squares = parameter.grad.square() + _EPSILON

        def running(name: str, value: Tensor) -> Tensor:
            weight = float(state["step"]) ** _DECAY_EXPONENT
            state[name] = state.get(name, value).lerp(value, weight)
            return state[name]

        if parameter.ndim != 2:
            return running("squares", squares).rsqrt()
        rows = running("rows", self._whole_mean(squares, 1, split_dim))
        columns = running("columns", self._whole_mean(squares, 0, split_dim))
        scale = torch.outer((rows / rows.mean()).rsqrt(), columns.rsqrt())
        return self._group.shard(scale, split_dim)

    def _whole_mean(self, squares: Tensor, dim: int, split_dim: int | None) -> Tensor:
        means = squares.mean(dim)
        if split_dim is None:
            return means
        if split_dim == dim:
            return self._group.all_reduce_(means) / self._group.size
        return self._group.all_gather(means)
