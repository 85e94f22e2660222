"""Whitening a new run's adapters, from one pass over a few of each task's training rows."""

from collections.abc import Mapping
from dataclasses import replace

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.rows import Row
from megatron_ptune.model.prompts.damping import measuring_damping
from megatron_ptune.model.prompts.whitening import measuring_shrinking
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.spreading import spread

_ROWS = 48
_TOKENS = 4096


def whiten_adapters(
    train_step: TrainStep, tasks: Mapping[str, TaskSpec], training: Examples
) -> None:
    """Sets each adapter's whitening and damping, which change no result yet, on all ranks.

    Every replica runs the same rows as one microbatch, so that the layout has no say in it.
    """
    adapted = {name: task for name, task in tasks.items() if task.has_adapter}
    if not adapted:
        return
    table = train_step.table
    by_task = table.current_parts()
    # A start that rows share counts for each of them, as it does in the loss.
    model = replace(train_step.runner.model, share_prefix=False)
    for name, task in adapted.items():
        runner = BatchRunner(model, {name: task})
        packed = runner.pack(dict(enumerate(_sample(task, training.of(name)))))
        measured = model.stage, packed.microbatch, set(table.specs[name])
        with measuring_shrinking(*measured) as shrinking, measuring_damping(*measured) as damping:
            runner.run_forward(packed, {name: by_task[name]}, lambda _, states: (states, None))
        table.set_buffers(name, {f"{array}_shrinking": x for array, x in shrinking.items()})
        table.scale_units(name, damping)


def _sample(task: TaskSpec, examples: Examples) -> list[Row]:
    """Returns rows from all over the file, which may be sorted by its labels."""

    def rows(most: int) -> list[Row]:
        objective = OBJECTIVES[task.objective]
        return [objective.training_row(task, x.row) for x in spread(examples, most)]

    usual = rows(_ROWS)
    tokens = sum(map(len, usual))
    return usual if tokens <= _TOKENS else rows(max(1, len(usual) * _TOKENS // tokens))
