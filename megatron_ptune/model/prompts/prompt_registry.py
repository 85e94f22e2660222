"""The finished prompts that a loaded backbone serves. They can come and go while it runs."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor

from megatron_ptune.config.specs.prompt import Prompt, is_lora
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.model.adapter_bank import AdapterBank
from megatron_ptune.model.methods import check_fits
from megatron_ptune.model.prompts.parts import Parts, local_parts
from megatron_ptune.model.stage import Stage


class PromptRegistry:
    """The loaded tasks, with this rank's parts of their prompts. All ranks change it alike."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.tasks: dict[str, TaskSpec] = {}
        self.parts: dict[str, dict[str, Tensor]] = {}
        """The parts of the tuned tasks, but for their adapters."""
        self.adapters = AdapterBank(stage)
        self._unfinished = Counter[str | None]()

    def add(self, task: TaskSpec, prompt: Prompt | None) -> None:
        if task.name in self.tasks:
            raise ValueError(f"the task {task.name!r} is there already")
        if prompt is not None:
            check_fits(task.name, prompt, self._stage.architecture)
            others = {name: array for name, array in prompt.items() if not is_lora(name)}
            self.parts[task.name] = local_parts(others, self._stage)
            if task.has_adapter:
                self.adapters.add(task.name, prompt)
        self.tasks[task.name] = task

    def update(self, task: TaskSpec, parts: Mapping[str, Tensor] | None) -> None:
        """Replace a task, and its prompt by parts that are on the device. They are not copied."""
        self.remove(task.name)
        self.tasks[task.name] = task
        if parts is not None:
            self.parts[task.name] = {name: x for name, x in parts.items() if not is_lora(name)}
            if task.has_adapter:
                self.adapters.add(task.name, parts)

    def is_in_use(self, name: str) -> bool:
        return self._unfinished[name] > 0

    def remove(self, name: str) -> None:
        if self.is_in_use(name):
            raise ValueError(f"the task {name!r} has unfinished requests")
        del self.tasks[name], self._unfinished[name]
        self.parts.pop(name, None)
        self.adapters.remove(name)

    def acquire(self, name: str | None) -> None:
        """Keep a task for a request, until its `release`. A plain prompt has no task."""
        if name is not None and name not in self.tasks:
            raise ValueError(f"there is no task {name!r}")
        self._unfinished[name] += 1

    def release(self, name: str | None) -> None:
        self._unfinished[name] -= 1

    def select(self, names: Iterable[str]) -> tuple[dict[str, TaskSpec], Parts]:
        """Some tasks, and in the same order the parts of those that have a prompt."""
        tasks = {name: self.tasks[name] for name in names}
        return tasks, {name: self.parts[name] for name in tasks if name in self.parts}
