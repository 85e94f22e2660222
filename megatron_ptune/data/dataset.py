"""Reading labelled files into examples, before any weights are loaded."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.console import notice
from megatron_ptune.data.encoding import RowEncoder
from megatron_ptune.data.records import BadRowError, Problems, Record, read_records
from megatron_ptune.data.rows import Row
from megatron_ptune.errors import UserError, counted, suggest

Split = Literal["train_ds", "validation_ds", "test_ds"]
TaskFile = tuple[str, str | None]
"""A path, and the task of all its rows if that is known."""


@dataclass(frozen=True, slots=True)
class Example:
    row: Row
    record: Record
    file: str
    answer: str | None


def load_split(
    model: ModelConfig, split: Split, encoders: Mapping[str, RowEncoder]
) -> list[Example]:
    """The new tasks' examples."""
    return load_examples(split_files(model, split), encoders, model.new_tasks)


def split_files(model: ModelConfig, split: Split) -> list[TaskFile]:
    own = [(path, task.taskname) for task in model.new_templates for path in getattr(task, split)]
    return [*((path, None) for path in getattr(model.data, split)), *own]


def load_examples(
    files: Sequence[TaskFile],
    encoders: Mapping[str, RowEncoder],
    wanted: Collection[str] | None = None,
) -> list[Example]:
    """Rows of a known task that is not `wanted` are left out, counted and said."""
    examples: list[Example] = []
    problems, left_out = Problems(), Counter[str]()
    for path, file_task in files:
        lines_before = problems.count + len(examples) + left_out.total()
        for record in read_records(path, problems):
            try:
                task = task_of(record, encoders, file_task)
                if wanted is None or task in wanted:
                    encoder = encoders[task]
                    examples.append(
                        Example(encoder.encode(record), record, path, encoder.answer(record))
                    )
                else:
                    left_out[task] += 1
            except BadRowError as problem:
                problems.add(record.origin, problem)
        if problems.count + len(examples) + left_out.total() == lines_before:
            problems.add(path, BadRowError("has no rows. Fill it, or leave it out."))
    problems.raise_if_any()
    for task, count in left_out.items():
        notice(f"Left out {counted(count, 'row')} of {task!r}, which is not a new task.")
    return examples


def check_every_task_has_rows(tasks: Sequence[str], examples: Sequence[Example]) -> None:
    present = {example.row.task for example in examples}
    for task in tasks:
        if task not in present:
            raise UserError(
                f"The task {task!r} has no training rows. Name a file that has some in "
                "model.data.train_ds, or leave the task out of model.new_tasks."
            )


def task_of(record: Record, names: Collection[str], given: str | None = None) -> str:
    """The task that a record names; or else the one given for its file, or the only one."""
    if record.fields.get("taskname") is None:
        if given is None and len(names) > 1:
            raise BadRowError(
                f"has no taskname, and there are several tasks. Name one of: {', '.join(names)}."
            )
        return given or next(iter(names))
    task = record.text("taskname")
    if given is not None and task != given:
        raise BadRowError(f"has the taskname {task!r}, but is given as {given!r}. Make them agree.")
    if task not in names:
        raise BadRowError(f"the task {task!r} has no template. {suggest(task, names)}")
    return task
