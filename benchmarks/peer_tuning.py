"""Whole runs of PEFT's prompt tuning and LoRA, on our rows in our order."""

from collections.abc import Iterator, Sequence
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
from megatron_ptune.training.plan.run_plan import RunPlan

_DECODED_AT_ONCE = 32
# Rows of like length go together, which spares the peer most of its padding.
_PADDED_TOKENS = 640


def tune_peer(plan: RunPlan, rate: float, prompt: Tensor | None = None) -> Any:
    """Returns a PEFT model, tuned from `prompt` or else as LoRA on all linear layers.

    As in PEFT's examples, AdamW's rate falls linearly. Dropout is off, as ours is.
    """
    model, steps = load_model(plan.backbone.folder.name), plan.loop.schedule.total_steps
    torch.manual_seed(plan.prompts.seed)
    peer = with_lora(model) if prompt is None else with_prompt(model, prompt)[0]
    peer.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW([p for p in peer.parameters() if p.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        optimizer.zero_grad()
        for loss in _loss_parts(peer, plan.data.batch(step * plan.loop.batch.global_size)):
            loss.backward()
        optimizer.step()
        schedule.step()
    return peer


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


def _loss_parts(peer: Any, rows: Sequence[Row]) -> Iterator[Tensor]:
    """Yields losses that add up to the mean over the rows' targets."""
    targets, waiting = sum(row.num_targets for row in rows), sorted(rows, key=len, reverse=True)
    while waiting:
        count = max(1, _PADDED_TOKENS // len(waiting[0]))
        batch = {key: x.to(peer.device) for key, x in padded_batch(waiting[:count]).items()}
        del waiting[:count]
        yield summed_loss(peer, batch) / targets
