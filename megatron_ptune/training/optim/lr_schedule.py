"""The learning rate at each step."""

import math

from megatron_ptune.config.optimizer import OptimizerConfig


def learning_rate(optim: OptimizerConfig, steps_done: int, total_steps: int) -> float:
    """A linear warm-up, then a decay to `min_lr` that ends `constant_steps` before the run does."""
    schedule, warmup = optim.sched, optim.sched.warmup_steps
    assert optim.lr is not None
    assert warmup is not None
    if steps_done < warmup:
        return optim.lr * (steps_done + 1) / (warmup + 1)
    if schedule.name == "WarmupPolicy":
        return optim.lr
    decay_steps = max(1, total_steps - warmup - schedule.constant_steps)
    progress = min(1.0, (steps_done - warmup) / decay_steps)
    is_cosine = schedule.name == "CosineAnnealing"
    left = (1 + math.cos(math.pi * progress)) / 2 if is_cosine else 1 - progress
    return schedule.min_lr + (optim.lr - schedule.min_lr) * left
