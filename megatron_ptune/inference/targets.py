"""The target writers of the objectives that have one, applied to rows of several tasks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.feedback.reference import Reference
from megatron_ptune.inference.target_writer import LoadedBackbone, TargetWriter
from megatron_ptune.inference.teacher.teacher import Teacher

# They run the engine, which lies above the objectives, so an objective cannot name its own.
_WRITERS: dict[str, Callable[[TaskSpec, LoadedBackbone], TargetWriter]] = {
    "distillation": Teacher,
    "preference": Reference,
}


class Targets:
    """Completes the rows of tasks that have a `TargetWriter`. Other rows pass through.

    Every rank makes the same calls.
    """

    def __init__(self, tasks: Iterable[TaskSpec], loaded: LoadedBackbone) -> None:
        self._tasks = [task for task in tasks if task.objective in _WRITERS]
        self._loaded = loaded
        self._writers: dict[str, TargetWriter] = {}

    def __bool__(self) -> bool:
        """Return whether any task has a writer."""
        return bool(self._tasks)

    def prepare(self, split: str, examples: Examples, scored_in: BatchSizes | None = None) -> None:
        """Work out the rows' targets, and with a batch size to score in, their baselines too."""
        for task in self._tasks:
            if rows := examples.of(task.name):
                if task.name not in self._writers:
                    self._writers[task.name] = _WRITERS[task.objective](task, self._loaded)
                self._writers[task.name].prepare(split, rows, scored_in)

    def complete(self, example: Example) -> Example:
        """Return the example with what was prepared for it, if anything."""
        writer = self._writers.get(example.row.task)
        return example if writer is None else writer.complete(example)

    def written_rows(self, examples: Examples) -> Iterator[dict[str, Any]]:
        """Yield the answers that were written for these rows, for people to read."""
        for name, writer in self._writers.items():
            yield from writer.written_rows(examples.of(name))
