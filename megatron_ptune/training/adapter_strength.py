"""Weakening a finished adapter, where validation shows that much of what it learned is noise.

A rate that suits a task with much to learn leaves noise in one that has little. The early steps do
not tell the two apart, so the finished adapter is scaled down if that lowers the loss.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.prompt import LORA_B
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.row_storage import Example
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.training_run import TrainingRun
from megatron_ptune.training.validator import Validator
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.spreading import spread
from megatron_ptune.utils.text_files import with_nulls

logger = get_logger(__name__)

_STRENGTHS = 0.8, 0.6, 0.4
_MIN_ROWS, _MAX_ROWS = 16, 64
_STANDARD_ERRORS = 2


def weakened_adapters(
    run: TrainingRun, tasks: Mapping[str, StoredTask], between_batches: Callable[[], None]
) -> dict[str, StoredTask]:
    """Returns the tasks that do clearly better with a weaker adapter. All ranks call it."""
    weakened = {}
    for name, task in tasks.items():
        rows = run.data.validation.of(name)
        if len(rows) < _MIN_ROWS or not _may_weaken(run.plan, task.spec):
            continue
        strength = _best_strength(task, spread(rows, _MAX_ROWS), run.validator, between_batches)
        if strength == 1:
            continue
        weaker = _scaled(task, strength)
        parts = run.validator.parts_of(weaker.prompt)
        scores = with_nulls(run.validator.of_task(name, parts, between_batches))
        if _is_no_worse(scores, task.tuning.validation):
            tuning = task.tuning.model_copy(update={"validation": scores})
            weakened[name] = replace(weaker, tuning=tuning)
            logger.info(
                f"the adapter of {name} does best at {strength:.0%} of its strength, and is stored "
                f"so: validation loss {scores['val_loss']:.4f}"
            )
    return weakened


def _may_weaken(plan: RunPlan, task: TaskSpec) -> bool:
    """Returns whether a task has a new adapter for free text, which is chosen by its loss."""
    objective, rule = OBJECTIVES[task.objective], plan.output.checkpoints
    learns_text = objective.generates and objective.learns_answers and not task.choices
    goes_by_loss = rule.save_best_model and rule.monitor == "val_loss"
    # New rows cannot show what a continued adapter would forget.
    is_new = task.has_adapter and task.name not in plan.prompts.stored_starts
    return is_new and learns_text and goes_by_loss and not objective.learns_from_feedback


def _best_strength(
    task: StoredTask,
    rows: Sequence[Example],
    validator: Validator,
    between_batches: Callable[[], None],
) -> float:
    """Returns the strength with the rows' lowest loss, or 1 if its gain may be chance."""

    def losses_at(strength: float) -> NDArray[np.float64]:
        parts = validator.parts_of(_scaled(task, strength).prompt)
        scored = validator.score(rows, {task.spec.name: parts}, [], between_batches)
        return np.array([x.score.loss for x in scored])

    strength, whole = 1.0, losses_at(1)
    best = whole
    for weaker in _STRENGTHS:
        if not (losses := losses_at(weaker)).sum() < best.sum():
            break
        strength, best = weaker, losses
    return strength if is_beyond_chance(whole - best) else 1


def is_beyond_chance(gains: NDArray[np.float64]) -> bool:
    """Returns whether the rows' mean gain is clearly above zero."""
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > _STANDARD_ERRORS * error)


def _is_no_worse(after: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """Returns whether the loss has not risen, and no other score has fallen."""
    if None in (*after.values(), *before.values()):
        return False
    signs = {name: -1 if name == "val_loss" else 1 for name in after.keys() & before.keys()}
    return all(sign * after[name] >= sign * before[name] for name, sign in signs.items())


def _scaled(task: StoredTask, strength: float) -> StoredTask:
    ups = {name: strength * x for name, x in task.arrays.items() if name.startswith(LORA_B)}
    return replace(task, arrays=task.arrays | ups)
