"""A whole training step, ours or PEFT's: batch building, forward, backward, clipping, optimiser."""

import time
from collections.abc import Sequence
from multiprocessing.pool import Pool
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.peer import (
    compile_by_region,
    load_model,
    padded_batch,
    summed_loss,
    with_lora,
    with_prompt,
)
from megatron_ptune.config.specs.prompt import EMBEDDINGS, layer_name
from megatron_ptune.data.rows import Row
from megatron_ptune.tasks.batch_runner import PackedBatch

# Every optimiser runs, but none moves its prompt, so that losses and gradients stay comparable.
_RATE = 0.0
_LOSS_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}


def losses_agree(loss: float, expected: float, dtype: torch.dtype) -> bool:
    return abs(loss / expected - 1) < _LOSS_TOLERANCES[dtype]


class Contender:
    parameters: list[nn.Parameter]
    """What trains. An adapter's first two are the A and B of the first layer's queries."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    @property
    def median_seconds(self) -> float:
        """Without the first step, which warms up."""
        return median(self.seconds[1:])

    def timed_step(self, rows: Sequence[Row]) -> float:
        """Returns the loss."""
        started = time.perf_counter()
        loss = self._step(rows)
        if self.parameters[0].is_cuda:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - started)
        return loss

    def gradient_direction(self, number: int = 0) -> Tensor:
        """That of one of the `parameters`."""
        found = self.parameters[number].grad
        assert found is not None
        gradient = found.float().cpu().flatten()
        return gradient / gradient.norm()

    def _step(self, rows: Sequence[Row]) -> float:
        raise NotImplementedError


class Ours(Contender):
    def __init__(self, case: Case, *overrides: str) -> None:
        super().__init__()
        self.plan, self._train_step, self.kernels = case.train_step(*overrides)
        self.micro_rows = self.plan.loop.batch.micro_size
        self.parameters = list(self._train_step.table.parameters())
        self.next_rows: Sequence[Row] | None = None
        """If they are known, a step packs them while the device computes, as the trainer does."""
        self._ahead: tuple[Sequence[Row], PackedBatch] | None = None

    def prompt_for_peer(self) -> Tensor:
        (arrays,) = self._train_step.table.finished().values()
        if EMBEDDINGS in arrays:
            whole = arrays[EMBEDDINGS]
        else:
            whole = np.stack([arrays[layer_name(n)] for n in range(len(arrays))], axis=1)
        return torch.tensor(whole, device=self.parameters[0].device)

    def _step(self, rows: Sequence[Row]) -> float:
        train_step, ahead, self._ahead = self._train_step, self._ahead, None
        if ahead is None or ahead[0] is not rows:
            ahead = rows, train_step.runner.prepare(rows, self.micro_rows)
        return train_step.run(ahead[1], len(self.seconds) + 1, _RATE, meanwhile=self._pack).loss

    def _pack(self) -> None:
        rows, train_step = self.next_rows, self._train_step
        if rows is not None:
            self._ahead = rows, train_step.runner.prepare(rows, self.micro_rows)


class Peft(Contender):
    """`backbone` is a model, or the name of one to load in `dtype`. Without a `prompt`, it is LoRA.

    With `autocast`, products are in bfloat16 whatever the weights are. With `answers_only`, the
    head of a decoder runs on the targets alone.
    """

    def __init__(
        self,
        backbone: str | nn.Module,
        prompt: Tensor | None,
        dtype: torch.dtype = torch.float32,
        *,
        autocast: bool = False,
        compiled: bool = False,
        answers_only: bool = False,
    ) -> None:
        super().__init__()
        self._answers_only = answers_only
        model = load_model(backbone, dtype) if isinstance(backbone, str) else backbone
        if prompt is None:
            self._model = with_lora(model)
        else:
            self._model, _ = with_prompt(model.to(prompt.device), prompt)
        self.parameters = [x for x in self._model.parameters() if x.requires_grad]
        if compiled:
            compile_by_region(model)
        self._optimizer = torch.optim.AdamW(self.parameters, lr=_RATE, fused=True)
        self._autocast = autocast

    def _step(self, rows: Sequence[Row]) -> float:
        device = self.parameters[0].device
        batch = {key: tensor.to(device) for key, tensor in padded_batch(rows).items()}
        self._optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=self._autocast):
            if self._answers_only:
                loss = summed_loss(self._model, batch) / sum(row.num_targets for row in rows)
            else:
                loss = self._model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self._optimizer.step()
        return float(loss.item())


class InPeerProcess(Contender):
    """PEFT in a process apart, where our settings of the memory allocator do not reach it."""

    def __init__(self, pool: Pool, backbone: str, prompt: Tensor, **options: bool) -> None:
        super().__init__()
        self._pool = pool
        arguments = backbone, prompt.cpu().numpy(), str(prompt.device), options
        self._number = pool.apply(_add_peer, arguments)

    def timed_step(self, rows: Sequence[Row]) -> float:
        loss, seconds = self._pool.apply(_step_peer, (self._number, rows))
        self.seconds.append(seconds)
        return loss


_peers: list[Peft] = []


def drop_peers() -> None:
    """To be run in the peers' process, which then serves the next case."""
    _peers.clear()
    torch.compiler.reset()


def _add_peer(backbone: str, prompt: np.ndarray, device: str, options: dict[str, Any]) -> int:
    _peers.append(Peft(backbone, torch.tensor(prompt, device=device), **options))
    return len(_peers) - 1


def _step_peer(number: int, rows: Sequence[Row]) -> tuple[float, float]:
    loss = _peers[number].timed_step(rows)
    return loss, _peers[number].seconds[-1]
