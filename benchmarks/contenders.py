"""A whole training step, ours or PEFT's: batch building, forward, backward, clipping, optimiser."""

import time
from collections.abc import Sequence
from multiprocessing.pool import Pool
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.peer import load_model, padded_batch, with_prompt
from megatron_ptune.data.rows import Row
from megatron_ptune.parallel.microbatches import reconfigured_microbatches

# Every optimiser runs, but none moves its prompt, so that losses and gradients stay comparable.
_RATE = 0.0


class Contender:
    prompt: Tensor

    def __init__(self) -> None:
        self.seconds: list[float] = []

    @property
    def median_seconds(self) -> float:
        """Without the first step, which warms up."""
        return median(self.seconds[1:])

    def timed_step(self, rows: Sequence[Row]) -> tuple[float, Tensor]:
        """The loss, and the direction of the prompt's gradient."""
        started = time.perf_counter()
        loss = self._step(rows)
        assert self.prompt.grad is not None
        gradient = self.prompt.grad.float().cpu()  # this waits for a GPU
        self.seconds.append(time.perf_counter() - started)
        return loss, gradient / gradient.norm()

    def _step(self, rows: Sequence[Row]) -> float:
        raise NotImplementedError


class Ours(Contender):
    def __init__(self, case: Case, *overrides: str) -> None:
        super().__init__()
        self.plan, self._train_step, self.kernels = case.train_step(*overrides)
        self.prompt = self._train_step.table.get_parameter("prompts.0.embeddings")

    def _step(self, rows: Sequence[Row]) -> float:
        train_step, micro_rows = self._train_step, self.plan.loop.batch.micro_size
        with reconfigured_microbatches(train_step.world, len(rows), micro_rows):
            return train_step.run(rows, len(self.seconds) + 1, _RATE).loss


class Peft(Contender):
    """`dtype` is that of the weights. With `autocast`, products are in bfloat16 all the same."""

    def __init__(
        self,
        backbone: str,
        prompt: Tensor,
        dtype: torch.dtype = torch.float32,
        *,
        autocast: bool = False,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self._model, self.prompt = with_prompt(
            load_model(backbone, dtype).to(prompt.device), prompt
        )
        if compiled:
            self._model.base_model.compile(dynamic=True)
        self._optimizer, self._autocast = torch.optim.AdamW([self.prompt], lr=_RATE), autocast

    def _step(self, rows: Sequence[Row]) -> float:
        device = self.prompt.device
        batch = {key: tensor.to(device) for key, tensor in padded_batch(rows).items()}
        self._optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=self._autocast):
            loss = self._model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_([self.prompt], 1.0)
        self._optimizer.step()
        return float(loss.item())


class InPeerProcess(Contender):
    """PEFT in a process apart, where our settings of the memory allocator do not reach it."""

    def __init__(self, pool: Pool, backbone: str, prompt: Tensor, **options: Any) -> None:
        super().__init__()
        self._pool = pool
        arguments = backbone, prompt.cpu().numpy(), str(prompt.device)
        self._number = pool.apply(_add_peer, arguments, options)

    def timed_step(self, rows: Sequence[Row]) -> tuple[float, Tensor]:
        loss, direction, seconds = self._pool.apply(_step_peer, (self._number, rows))
        self.seconds.append(seconds)
        return loss, torch.from_numpy(direction)


_peers: list[Peft] = []


def _add_peer(backbone: str, prompt: np.ndarray, device: str, **options: Any) -> int:
    _peers.append(Peft(backbone, torch.tensor(prompt, device=device), **options))
    return len(_peers) - 1


def _step_peer(number: int, rows: Sequence[Row]) -> tuple[float, np.ndarray, float]:
    loss, direction = _peers[number].timed_step(rows)
    return loss, direction.numpy(), _peers[number].seconds[-1]
