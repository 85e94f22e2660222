"""The output head and its loss, a chunk of targets at a time, over a split vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.parallel.megatron_core import tensor_parallel
from megatron_ptune.parallel.world import Group

LOGITS_PER_CHUNK = 2**23
_GPU_LOGITS_PER_CHUNK = 2**25  # smaller chunks would be done before the next is launched


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's rows of the head. Rows from `vocab_size` on only even out the shards."""

    matrix: FrozenMatrix
    vocab_size: int
    group: Group
    bias: Tensor | None = None

    @property
    def first_id(self) -> int:
        return self.group.rank * self.matrix.outputs

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.matrix(hidden).float()
        if self.bias is not None:
            logits += self.bias
        real_tokens = max(0, self.vocab_size - self.first_id)
        logits[:, real_tokens:] = -torch.inf
        return logits

    def whole_logits(self, hidden: Tensor) -> Tensor:
        return self.group.all_gather(self.logits(hidden), dim=1)[:, : self.vocab_size]

    def chunks(self, labels: Tensor) -> list[slice]:
        logits = LOGITS_PER_CHUNK if labels.is_cpu else _GPU_LOGITS_PER_CHUNK
        size = max(1, logits // self.matrix.outputs)
        return [slice(start, start + size) for start in range(0, len(labels), size)]

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.group.size == 1:  # two kernels, where megatron-core's takes dozens
            return F.cross_entropy(logits, labels, reduction="none")
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels)

    def best_tokens(self, logits: Tensor) -> Tensor:
        """Each row's most likely token in the whole vocabulary; the lowest id on a tie."""
        scores, ids = logits.max(dim=1)
        scores = self.group.all_gather(scores[None])
        ids = self.group.all_gather(ids[None] + self.first_id)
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
        losses[chunk] = head.losses(logits, labels[chunk])
    return losses, best


class _TokenLosses(torch.autograd.Function):
    """Takes each chunk's gradient at once, so only [targets, hidden] is kept, not the softmax."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, labels: Tensor, head: VocabularyShard) -> Tensor:
        losses = hidden.new_empty(len(labels), dtype=torch.float32)
        gradients = torch.empty_like(hidden)
        for chunk in head.chunks(labels):
            logits = head.logits(hidden[chunk]).requires_grad_()
            with torch.enable_grad():
                loss = head.losses(logits, labels[chunk])
            (logit_gradients,) = torch.autograd.grad(loss, logits, torch.ones_like(loss))
            losses[chunk] = loss
            gradients[chunk] = head.matrix.backward(logit_gradients.to(hidden.dtype))
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradients,) = ctx.saved_tensors
        return (gradients * loss_gradients[:, None]).to(gradients.dtype), None, None
