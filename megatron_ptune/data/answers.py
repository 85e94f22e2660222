"""Settings of a task that follow from its answers."""

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.errors import UserError

_MOST_CHOICES = 1000


def settle_choices(model: ModelConfig, training: Examples) -> None:
    """Fill in `choices: auto`, and check that listed choices cover the training answers."""
    for task in (task for task in model.new_templates if task.choices):
        distinct, _ = training.of(task.taskname).distinct_answers()
        if task.choices == "auto":
            if not 0 < len(distinct) <= _MOST_CHOICES:
                raise UserError(
                    f"The task {task.taskname!r} has {len(distinct):,} different training "
                    f"answers, and choices: auto takes 1 to {_MOST_CHOICES:,}. List the choices, "
                    "or leave the setting out."
                )
            task.choices = sorted(example.answer or "" for example in distinct)
        allowed = set(task.choice_list)
        for example in distinct:
            if example.answer not in allowed:
                raise UserError(
                    f"{example.row.origin}: the answer {example.answer!r} is not among the choices "
                    f"of {task.taskname!r}. Add it to them, or set choices: auto."
                )


def settle_lengths(model: ModelConfig, examples: Examples) -> None:
    """By default, a task may write half as much again as its longest answer."""
    for task in model.task_templates:
        longest = int(examples.of(task.taskname).column("answer_tokens").max(initial=0))
        task.tokens_to_generate = task.tokens_to_generate or 3 * longest // 2 or None
