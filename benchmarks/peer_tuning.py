"""Whole runs of PEFT's prompt tuning and LoRA, on our rows in our order."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.peer import (
    generate_answers,
    load_model,
    padded_batch,
    summed_loss,
    with_lora,
    with_prompt,
)
from megatron_ptune.data.rows import Row
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.inference.evaluation.intervals import score_of
from megatron_ptune.inference.evaluation.metrics import METRICS
from megatron_ptune.kernels.linear.frozen import FrozenMatrix, PackedMatrix, onednn_is_faster, works
from megatron_ptune.training.plan.run_plan import RunPlan

_DECODED_AT_ONCE = 32
# Rows of like length go together, which spares the peer most of its padding.
_PADDED_TOKENS = 640


class PeerRun:
    """A PEFT model that trains from `prompt`, or else as LoRA on all linear layers.

    As in PEFT's examples, AdamW's rate falls linearly. Dropout is off, as ours is.
    """

    def __init__(
        self, plan: RunPlan, rate: float, prompt: Tensor | None = None, *, own_matmul: bool = False
    ) -> None:
        """With `own_matmul` it multiplies as PEFT does by default, in float32."""
        self._plan, model = plan, load_model(plan.backbone.folder.name)
        if torch.cuda.is_available():
            model.cuda()
        elif not own_matmul:
            _give_our_matmul(model, bf16=plan.kernels.precision == "bf16")
        torch.manual_seed(plan.prompts.seed)
        self.model = with_lora(model) if prompt is None else with_prompt(model, prompt)[0]
        trained = [x for x in self.model.parameters() if x.requires_grad]
        steps = plan.loop.schedule.total_steps
        self._optimizer = torch.optim.AdamW(trained, rate, fused=True)
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimizer, 1.0, 0.0, steps)

    def step(self, number: int) -> float:
        """Trains on the batch of that step, counted from 0, and returns its loss."""
        rows, total = self._plan.data.batch(number * self._plan.loop.batch.global_size), 0.0
        self._optimizer.zero_grad()
        for loss in _loss_parts(self.model, rows):
            loss.backward()
            total += loss.item()
        self._optimizer.step()
        self._schedule.step()
        return total


def peer_test_accuracy(plan: RunPlan, peer: Any) -> float:
    """Returns the accuracy of the peer's greedy answers to the test rows."""
    (task,) = plan.prompts.tasks.values()
    builder = RequestBuilder(task, {}, plan.backbone, plan.tokenizer)
    requests = [builder.for_row(example.record) for example in plan.data.test]
    texts = generate_answers(peer, requests, plan.tokenizer, _DECODED_AT_ONCE)
    return score_of(METRICS["accuracy"](texts, [[x.answer or ""] for x in plan.data.test]))


@torch.no_grad()
def peer_validation_loss(plan: RunPlan, peer: Any) -> float:
    """Returns the peer's mean loss over the targets of the validation rows."""
    return sum(loss.item() for loss in _loss_parts(peer, list(plan.data.validation.rows)))


def _give_our_matmul(model: Any, *, bf16: bool) -> None:
    """Has the frozen linears multiply as ours do, which on some CPUs is twice as fast."""
    from transformers.pytorch_utils import Conv1D

    def multiply(matrix: FrozenMatrix, bias: Tensor | None, inputs: Tensor) -> Tensor:
        outputs = matrix(inputs.flatten(0, -2).to(dtype), bias)
        return outputs.float().unflatten(0, inputs.shape[:-1])

    dtype = torch.bfloat16 if bf16 else torch.float32
    packs = works(PackedMatrix, model.device, dtype) and (bf16 or onednn_is_faster(dtype))
    kind = PackedMatrix if packs else FrozenMatrix
    for module in model.requires_grad_(False).modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            if bf16 and module is model.get_output_embeddings():
                weight = weight - weight.mean(0)  # as ours: GPT-2's logits are too large to round
            bias = None if module.bias is None else module.bias.to(dtype)
            forward = partial(multiply, kind(weight.to(dtype).contiguous()), bias)
            module.forward = forward  # type: ignore[method-assign]


def _loss_parts(peer: Any, rows: Sequence[Row]) -> Iterator[Tensor]:
    """Yields losses that add up to the mean over the rows' targets."""
    targets, waiting = sum(row.num_targets for row in rows), sorted(rows, key=len, reverse=True)
    while waiting:
        count = max(1, _PADDED_TOKENS // len(waiting[0]))
        batch = {key: x.to(peer.device) for key, x in padded_batch(waiting[:count]).items()}
        del waiting[:count]
        yield summed_loss(peer, batch) / targets
