"""Whitening a new run's adapters, from a few of each task's training rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_ptune.config.specs.prompt import HEAD_WEIGHT, LORA_B
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.rows import Row
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.prompts.whitening import input_shrinking, output_shrinking
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.spreading import spread

_ROWS = 48
_TOKENS = 4096
_GRADIENTS = 8


def whiten_adapters(
    train_step: TrainStep, tasks: Mapping[str, TaskSpec], training: Examples
) -> None:
    """Sets each adapter's whitening, which changes no result yet. All ranks call it together."""
    adapted = {name: task for name, task in tasks.items() if task.has_adapter}
    if not adapted:
        return
    by_task = train_step.table.current_parts()
    for name, task in adapted.items():
        rows = _sample(task, training)
        _whiten_inputs(train_step, task, {name: by_task[name]}, rows)
        _whiten_outputs(train_step, tasks, name, rows)
    train_step.table.zero_grad()


def whitening_rows(task: TaskSpec, training: Examples) -> list[int]:
    """Returns the numbers of the rows that it may read, from all over a file that may be sorted."""
    numbers = training.is_of(task.name).nonzero()[0].tolist() if task.has_adapter else []
    return spread(numbers, _ROWS)


def _whiten_inputs(train_step: TrainStep, task: TaskSpec, parts: Parts, rows: list[Row]) -> None:
    """Every replica runs the same rows as one microbatch, so that the layout has no say in it."""
    # A start that rows share counts for each of them, as it does in the loss.
    model, table = replace(train_step.runner.model, share_prefix=False), train_step.table
    runner = BatchRunner(model, {task.name: task})
    packed = runner.pack(dict(enumerate(rows)))
    run = partial(runner.run_forward, packed, parts, lambda _, states: (states, None))
    found = input_shrinking(model.stage, packed.microbatch, set(table.specs[task.name]), run)
    table.set_buffers(task.name, {f"{array}_shrinking": x for array, x in found.items()})


def _whiten_outputs(
    train_step: TrainStep, tasks: Mapping[str, TaskSpec], task: str, rows: list[Row]
) -> None:
    """The gradients are those of ordinary steps, which fit the memory on any layout."""
    runner, table = train_step.runner, train_step.table
    # Graphs of these small batches would never be replayed.
    eager = BatchRunner(replace(runner.model, recorder=None), tasks, runner.micro_rows)
    step, gradients = TrainStep(table, eager, None, copy(train_step.loss_scale)), defaultdict(list)
    with _with_random_head(table.parameters_of(task)):
        for first in range(min(_GRADIENTS, len(rows))):
            while step.run(rows[first::_GRADIENTS], 0, 0.0).scale_was_too_high:
                pass  # it has no optimiser, so only its copy of the scale changes
            for name, parameter in table.parameters_of(task).items():
                if name.startswith(LORA_B) and parameter.grad is not None:
                    gradients[name].append(parameter.grad.cpu())
    for name, found in gradients.items():
        table.set_buffers(task, {f"{name}_output_shrinking": output_shrinking(found, step.world)})


@contextmanager
def _with_random_head(parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Stands in for a new classifier, whose zeros would pass no gradient back."""
    head = parameters.get(HEAD_WEIGHT)
    if head is None or head.any():
        yield
        return
    drawn = torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    head.detach().copy_(drawn / head.shape[1] ** 0.5)
    yield
    head.detach().zero_()


def _sample(task: TaskSpec, training: Examples) -> list[Row]:
    rows = [training[number].row for number in whitening_rows(task, training)]
    rows = [OBJECTIVES[task.objective].training_row(task, row) for row in rows]
    affordable = len(rows) * _TOKENS // sum(map(len, rows))
    return spread(rows, max(1, affordable))
