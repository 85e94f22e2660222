"""The output head and its loss, a chunk of targets at a time, over a split vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ptune.kernels.budgets import GPU_LOGITS_PER_CHUNK, LOGITS_PER_CHUNK
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.layer_kernels import LayerKernels
from megatron_ptune.kernels.linear import FrozenMatrix


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's rows of the head."""

    matrix: FrozenMatrix
    columns: LogitShard
    kernels: LayerKernels
    softcap: float | None = None

    def products(self, hidden: Tensor) -> Tensor:
        products, softcap = self.matrix(hidden), self.softcap
        return softcap * torch.tanh(products.float() / softcap) if softcap else products

    def logits(self, hidden: Tensor) -> Tensor:
        return self.columns.logits(self.products(hidden))

    def whole_logits(self, hidden: Tensor) -> Tensor:
        logits = self.columns.group.all_gather(self.logits(hidden), dim=1)
        return logits[:, : self.columns.vocab_size]

    def chunks(self, labels: Tensor) -> list[slice]:
        logits = LOGITS_PER_CHUNK if labels.is_cpu else GPU_LOGITS_PER_CHUNK
        size = max(1, logits // self.columns.width)
        return [slice(start, start + size) for start in range(0, len(labels), size)]

    def best_tokens(self, logits: Tensor) -> Tensor:
        """Each row's most likely token in the whole vocabulary; the lowest id on a tie."""
        scores, ids = logits.max(dim=1)
        scores = self.columns.group.all_gather(scores[None])
        ids = self.columns.group.all_gather(ids[None] + self.columns.first_id)
        return ids.gather(0, scores.argmax(dim=0, keepdim=True))[0]


def token_losses(head: VocabularyShard, hidden: Tensor, labels: Tensor) -> Tensor:
    """Each target's cross-entropy. The gradient that reaches `hidden` is this shard's part."""
    return _TokenLosses.apply(hidden, labels, head)


def score_tokens(head: VocabularyShard, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's cross-entropy and the most likely token in its place, without gradients."""
    losses = hidden.new_empty(len(labels), dtype=torch.float32)
    best = torch.empty_like(labels)
    for chunk in head.chunks(labels):
        logits = head.logits(hidden[chunk])
        best[chunk] = head.best_tokens(logits)
        losses[chunk] = head.columns.losses(logits, labels[chunk])
    return losses, best


class _TokenLosses(torch.autograd.Function):
    """Takes each chunk's gradient at once, so only [targets, hidden] is kept, not the softmax."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, labels: Tensor, head: VocabularyShard) -> Tensor:
        losses = hidden.new_empty(len(labels), dtype=torch.float32)
        gradients = torch.empty_like(hidden)
        for chunk in head.chunks(labels):
            losses[chunk], gradients[chunk] = _chunk_loss(head, hidden[chunk], labels[chunk])
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradients,) = ctx.saved_tensors
        return (gradients * loss_gradients[:, None]).to(gradients.dtype), None, None


def _chunk_loss(head: VocabularyShard, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    products = head.products(hidden)
    slopes = 1 - (products / head.softcap).square_() if head.softcap else None
    losses, gradients = head.kernels.cross_entropy(products, labels, head.columns)
    if slopes is not None:
        gradients = slopes.mul_(gradients).to(hidden.dtype)
    return losses, head.matrix.backward(gradients)
