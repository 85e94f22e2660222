"""Scoring every validation row exactly once, overall and by task."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.rows import Row
from megatron_ptune.objectives.text import RowScore, TextObjective
from megatron_ptune.parallel.microbatches import calculator_restored
from megatron_ptune.parallel.world import World


def validate(
    model: ModelConfig,
    objective: TextObjective,
    rows: Sequence[Row],
    prompts: Tensor | None,
    world: World,
    before_each_batch: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """`val_loss`, `val_rows` and `val_accuracy`, and the same for each task under `tasks`."""
    size, micro_rows = model.validation_global_batch_size, model.validation_micro_batch_size
    assert size is not None
    assert micro_rows is not None
    scores: list[RowScore] = []
    with calculator_restored(world):
        for start in range(0, len(rows), size):
            before_each_batch()
            scores += objective.score(rows[start : start + size], prompts, micro_rows)
    by_task = defaultdict(list)
    for row, score in zip(rows, scores, strict=True):
        by_task[row.task].append(score)
    return _summary(scores) | {"tasks": {task: _summary(own) for task, own in by_task.items()}}


def _summary(scores: Sequence[RowScore]) -> dict[str, Any]:
    loss = sum(score.loss for score in scores) / sum(score.targets for score in scores)
    summary = {"val_loss": loss, "val_rows": len(scores)}
    if answered := [score.exact for score in scores if score.exact is not None]:
        summary["val_accuracy"] = sum(answered) / len(answered)
    return summary
