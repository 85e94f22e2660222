"""Muon (Jordan and others, 2024) for prompts: momentum, made orthogonal across virtual tokens."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# Five rounds of this polynomial take any singular value above 0.003 to between 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = 5


class Muon(torch.optim.Optimizer):
    """Muon for parameters of [tokens, ..., width]: vectors, or each head's keys and values.

    Similar tokens get similar gradients, and Adam would move them alike. Here each takes its own
    direction, and an entry moves by about the rate. A head is whole on one rank, so no exchange is
    needed. PyTorch's own Muon takes only matrices, and rounds them to bfloat16.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for settings in self.param_groups:
            by_shape = defaultdict(list)  # all of a deep prompt's layers in one matmul
            for parameter in settings["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                updates = self._updates(parameters, settings["momentum"])
                torch._foreach_mul_(parameters, 1 - settings["lr"] * settings["weight_decay"])
                torch._foreach_sub_(parameters, updates.unbind(), alpha=settings["lr"])

    def _updates(self, parameters: list[Any], momentum: float) -> Tensor:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        held = [self.state[parameter]["momentum"] for parameter in parameters]
        gradients, means = torch.stack([x.grad for x in parameters]), torch.stack(held)
        # A head without a gradient rests, or fading momentum would move it at full speed.
        is_active = (gradients != 0).any(dim=(1, -1), keepdim=True)
        means = torch.where(is_active, means.lerp(gradients, 1 - momentum), means)
        torch._foreach_copy_(held, means.unbind())
        ahead = gradients.lerp(means, momentum) * is_active  # Nesterov's look ahead
        return _orthogonal(ahead.movedim(1, -2)).movedim(-2, 1)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values made about equal, and entries of about one."""
    rows, columns = matrices.shape[-2:]
    if rows > columns:
        return _orthogonal(matrices.mT).mT
    x = matrices.flatten(0, -3)
    # In float64, since the squares of a clipped gradient's entries can underflow.
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float64)
    x = x / norms.to(x.dtype).clamp(min=torch.finfo(x.dtype).tiny)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return columns**0.5 * x.view(matrices.shape)
