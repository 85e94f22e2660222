"""Weakening a finished adapter, where validation shows that much of what it learned is noise.

A rate that suits a task with much to learn leaves noise in one that has little. The early steps do
not tell the two apart, so the finished adapter is scaled down if that lowers the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from megatron_ptune.config.specs.prompt import LORA_B
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.inference.evaluation.scoring import Scored, mean_loss
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.validator import Validator
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.spreading import spread
from megatron_ptune.utils.text_files import with_nulls

logger = get_logger(__name__)

_STRENGTHS = 0.8, 0.6, 0.4
_MIN_ROWS, _MAX_ROWS = 16, 64
_STANDARD_ERRORS = 2


def may_weaken(plan: RunPlan, task: TaskSpec) -> bool:
    """Returns whether a task has a new adapter for free text, which is chosen by its loss."""
    objective, rule = OBJECTIVES[task.objective], plan.output.checkpoints
    learns_text = objective.generates and objective.learns_answers and not task.choices
    goes_by_loss = rule.save_best_model and rule.monitor == "val_loss"
    # New rows cannot show what a continued adapter would forget.
    is_new = task.has_adapter and task.name not in plan.prompts.stored_starts
    return is_new and learns_text and goes_by_loss and not objective.learns_from_feedback


def at_best_strength(
    task: StoredTask, rows: Examples, validator: Validator, between_batches: Callable[[], None]
) -> StoredTask:
    """Returns the task, with a weaker adapter if that does clearly better on its validation rows.

    All ranks call it together.
    """
    if len(rows) < _MIN_ROWS:
        return task
    name, sample = task.spec.name, spread(rows, _MAX_ROWS)

    def scored_at(strength: float) -> list[Scored]:
        parts = validator.parts_of(_scaled(task, strength).prompt)
        return validator.score(sample, {name: parts}, [], between_batches)

    strength, whole = 1.0, scored_at(1)
    best = whole
    for weaker in _STRENGTHS:
        if not mean_loss(scored := scored_at(weaker)) < mean_loss(best):
            break
        strength, best = weaker, scored
    if not _is_clearly_better(best, whole):
        return task
    task = _scaled(task, strength)
    scores = validator.of_task(name, validator.parts_of(task.prompt), between_batches)
    logger.info(
        f"the adapter of {name} does best at {strength:.0%} of its strength, and is stored so: "
        f"validation loss {scores['val_loss']:.4f}"
    )
    return replace(task, tuning=task.tuning.model_copy(update={"validation": with_nulls(scores)}))


def _is_clearly_better(after: Sequence[Scored], before: Sequence[Scored]) -> bool:
    """Returns whether the rows' loss falls beyond chance, with no fewer exact answers."""
    gains = np.array([x.score.loss - y.score.loss for x, y in zip(before, after, strict=True)])
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    exact_after, exact_before = (sum(bool(x.score.exact) for x in rows) for rows in (after, before))
    return bool(gains.mean() > _STANDARD_ERRORS * error) and exact_after >= exact_before


def _scaled(task: StoredTask, strength: float) -> StoredTask:
    ups = {name: strength * x for name, x in task.arrays.items() if name.startswith(LORA_B)}
    return replace(task, arrays=task.arrays | ups)
