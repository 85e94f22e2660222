"""Answering with a run's prompts as they are now, on the backbone that they train on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.training.plan.run_plan import RunPlan


class LivePredictor:
    """A run's one predictor. Its KV cache and a step's activations use the same memory in turn."""

    def __init__(self, plan: RunPlan, model: PromptedStage) -> None:
        self.model, self._tokenizer = model, plan.tokenizer
        self._tasks = [task.untuned() for task in plan.prompts.tasks.values()]
        self._cache_tokens = plan.kernels.kv_cache_tokens

    @contextmanager
    def with_prompts(self, tasks: Sequence[TaskSpec], prompts: Parts) -> Iterator[Predictor]:
        """Yields it with these tasks. One that has no parts among the `prompts` is untuned."""
        predictor = self._predictor
        for task in tasks:
            predictor.update_task(as_prompted(task, prompts), prompts.get(task.name))
        predictor.fit_cache()  # training may have taken more memory since the last time
        yield predictor
        # The next steps need the memory of the cache, and of these copies of the prompts.
        predictor.free_cache()
        for task in tasks:
            predictor.update_task(task.untuned(), None)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, self._tokenizer, self._tasks, {}, self._cache_tokens)


def as_prompted(task: TaskSpec, prompts: Parts) -> TaskSpec:
    """Returns the task as it runs with these prompts."""
    return task if task.name in prompts else task.untuned()
