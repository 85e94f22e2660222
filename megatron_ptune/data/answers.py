"""Settings of a task that follow from its answers."""

from collections.abc import Sequence

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.dataset import Example
from megatron_ptune.errors import UserError

_MOST_CHOICES = 1000


def settle_choices(model: ModelConfig, training: Sequence[Example]) -> None:
    """Fill in `choices: auto`, and check that listed choices cover the training answers."""
    for task in model.new_templates:
        own = [example for example in training if example.row.task == task.taskname]
        if task.choices == "auto":
            task.choices = sorted({example.answer for example in own if example.answer})
            if not 0 < len(task.choices) <= _MOST_CHOICES:
                raise UserError(
                    f"The task {task.taskname!r} has {len(task.choices):,} different training "
                    f"answers, and choices: auto takes 1 to {_MOST_CHOICES:,}. List the choices, "
                    "or leave the setting out."
                )
        allowed = set(task.choice_list)
        for example in own if allowed else ():
            if example.answer not in allowed:
                raise UserError(
                    f"{example.row.origin}: the answer {example.answer!r} is not among the choices "
                    f"of {task.taskname!r}. Add it to them, or set choices: auto."
                )


def settle_lengths(model: ModelConfig, examples: Sequence[Example]) -> None:
    """By default, a task may write half as much again as its longest answer."""
    for task in model.task_templates:
        rows = [x.row for x in examples if x.row.task == task.taskname and x.answer]
        if rows and task.tokens_to_generate is None:
            task.tokens_to_generate = 3 * max(len(r.text) - r.answer_start for r in rows) // 2
