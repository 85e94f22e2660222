"""Judging validations: each task's best step, the checkpoints to keep, and when to stop early."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ptune.config.experiment import CheckpointConfig, EarlyStoppingConfig, MonitorConfig

Validations = Mapping[int, dict[str, Any]]


def best_steps(
    validations: Validations, monitor: MonitorConfig, task: str | None = None
) -> list[int]:
    """Returns the validated steps from best to worst, overall or for one task.

    The loss breaks ties, and stands in for a metric that a task does not have.
    """
    ranked = []
    for step, scores in validations.items():
        if task is not None:
            scores = scores["tasks"].get(task, {})
        cost = cost_of(scores, monitor if monitor.monitor in scores else MonitorConfig())
        if cost is not None:
            ranked.append((cost, scores["val_loss"], step))
    return [step for _, _, step in sorted(ranked)]


def steps_to_keep(
    saved: Sequence[int], validations: Validations, keep: CheckpointConfig
) -> set[int]:
    """Returns the steps whose checkpoints stay: the last and the best.

    The one before the last stays too, if the last would be left without a spare.
    """
    if keep.save_top_k == -1:
        return set(saved)
    best = [step for step in best_steps(validations, keep) if step in saved]
    kept = {saved[-1], *best[: keep.save_top_k]}
    return set(saved[-2:]) if len(kept) == 1 and keep.save_top_k else kept


def has_stalled(validations: Validations, rule: EarlyStoppingConfig) -> bool:
    """Whether `patience` validations in a row have failed to improve by more than `min_delta`."""
    best, waited = float("inf"), 0
    for _, scores in sorted(validations.items()):
        cost = cost_of(scores, rule)
        if cost is not None and cost < best - rule.min_delta:
            best, waited = cost, 0
        else:
            waited += 1
    return waited >= rule.patience


def cost_of(scores: dict[str, Any], monitor: MonitorConfig) -> float | None:
    """Returns a score of which less is better, or None if there is none or the loss overflowed."""
    value = scores.get(monitor.monitor)
    if value is None or scores["val_loss"] is None:
        return None
    return float(value if monitor.mode == "min" else -value)
