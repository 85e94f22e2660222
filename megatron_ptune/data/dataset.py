"""Reading every file of a split into rows, before any weights are loaded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.console import notice
from megatron_ptune.data.encoding import RowEncoder
from megatron_ptune.data.records import BadRowError, Problems, Record, read_records
from megatron_ptune.data.rows import Row
from megatron_ptune.errors import UserError, counted, suggest

Split = Literal["train_ds", "validation_ds"]


def load_split(
    model: ModelConfig, split: Split, encoders: Mapping[str, RowEncoder], vocab_size: int
) -> list[Row]:
    """The split's rows for the tasks in `encoders`. Those of other tasks are counted, and said."""
    names = [task.taskname for task in model.task_templates]
    problems = Problems()
    rows: list[Row] = []
    left_out: Counter[str] = Counter()
    for path, file_task in _files(model, split):
        is_empty = True
        for record in read_records(path, problems):
            is_empty = False
            try:
                task = task_of(record, names, file_task)
                if task in encoders:
                    rows.append(_within_vocabulary(encoders[task].encode(record), vocab_size))
                else:
                    left_out[task] += 1
            except BadRowError as problem:
                problems.add(record.origin, problem)
        if is_empty:
            problems.add(path, BadRowError(f"has no rows. Fill it, or take it out of {split}."))
    problems.raise_if_any()
    for task, count in left_out.items():
        notice(f"{split}: left out {counted(count, 'row')} of {task!r}, which is not a new task.")
    return rows


def check_every_task_has_rows(tasks: Sequence[str], rows: Sequence[Row]) -> None:
    present = {row.task for row in rows}
    for task in tasks:
        if task not in present:
            raise UserError(
                f"The task {task!r} has no training rows. Name a file that has some in "
                "model.data.train_ds, or leave the task out of model.new_tasks."
            )


def task_of(record: Record, names: Sequence[str], file_task: str | None = None) -> str:
    """The task that a record names, or else the only one that it can belong to."""
    if record.fields.get("taskname") is None:
        if file_task is None and len(names) > 1:
            raise BadRowError(
                f"has no taskname, and there are several tasks. Add one of: {', '.join(names)}."
            )
        return file_task or names[0]
    task = record.text("taskname")
    if file_task is not None and task != file_task:
        raise BadRowError(
            f"has the taskname {task!r}, in a file of the task {file_task!r}. Make them agree."
        )
    if task not in names:
        raise BadRowError(f"the task {task!r} has no template. {suggest(task, names)}")
    return task


def _files(model: ModelConfig, split: Split) -> Iterator[tuple[str, str | None]]:
    """Each file, with the task whose template lists it."""
    yield from ((path, None) for path in getattr(model.data, split))
    for task in model.task_templates:
        if task.taskname in model.new_tasks:
            yield from ((path, task.taskname) for path in getattr(task, split))


def _within_vocabulary(row: Row, vocab_size: int) -> Row:
    highest = max(row.text.max(), -1 if row.source is None else row.source.max())
    if highest >= vocab_size:
        raise BadRowError(
            f"has the token id {highest}, but the backbone knows only {vocab_size} tokens. "
            "Set model.tokenizer to the one that it was trained with."
        )
    return row
