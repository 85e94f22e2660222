"""The tasks of a run, with what the run's own settings give those that it trains."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from megatron_ptune.config.prompt_methods import InitMethod
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.tasks.checks.tasks import check_init, check_task_names, check_trainable
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, counted


def complete_requests(
    model: ModelConfig, tasks: Sequence[TaskRequest]
) -> tuple[ModelConfig, dict[str, TaskRequest]]:
    """Returns the model with its `new_tasks`, and the tasks with their defaults and starts."""
    check_task_names(model, [task.name for task in tasks])
    by_name = {task.name: task for task in tasks}
    model = model.with_values({"new_tasks": model.new_tasks or tuple(by_name)})
    new_tasks = [by_name[name] for name in model.new_tasks]
    for task in new_tasks:
        check_trainable(model, task)
    new_tasks = [_with_run_defaults(task, model) for task in new_tasks]
    if model.reads_prompt_tuning:
        new_tasks = list(_with_inits(new_tasks, model))
    # Stored with each task, the length stays its own in other archives, and a later option wins.
    model = model.with_values({"inference.tokens_to_generate": None})
    return model, by_name | {task.name: task for task in new_tasks}


def _with_run_defaults(task: TaskRequest, model: ModelConfig) -> TaskRequest:
    objective, metric = OBJECTIVES[task.objective], model.validation_metric
    if not objective.generates:
        # Its first metric is in place already, as the objective's own default.
        is_another = metric in objective.metrics[1:]
        return replace(task, validation_metric=metric) if is_another else task
    if metric not in (None, *objective.metrics):
        raise UserError(f"model.validation_metric {metric} is not for {task.objective}.")
    length = task.tokens_to_generate or model.inference.tokens_to_generate
    task = replace(task, tokens_to_generate=length)
    if task.template.has_answer and task.validation_metric is None:
        task = replace(task, validation_metric=metric)
        try:
            objective.check_metric_suits(task)
        except SettingError as error:
            raise UserError(f"model.{error.key}, for {task.name!r}: {error}.") from None
    return task


def _with_inits(tasks: Sequence[TaskRequest], model: ModelConfig) -> Iterable[TaskRequest]:
    """Yields the tasks with a method and a text. The training answers later decide `auto`."""
    section = model.prompt_tuning
    for key in ("new_prompt_init_methods", "new_prompt_init_text"):
        given = len(getattr(section, key))
        if given not in (0, len(tasks)):
            raise UserError(
                f"model.prompt_tuning.{key} has {counted(given, 'value')}. "
                f"Give one for each new task, in this order: {', '.join(model.new_tasks)}."
            )
    texts = section.new_prompt_init_text or (None,) * len(tasks)
    methods = section.new_prompt_init_methods or tuple(map(_implied_method, tasks, texts))
    for task, method, text in zip(tasks, methods, texts, strict=True):
        check_init(model, task, method, text)
        yield replace(task, init_method=method, init_text=text)


def _implied_method(task: TaskRequest, text: str | None) -> InitMethod:
    if task.init_from_task:
        return "task"
    if text:
        return "text"
    return OBJECTIVES[task.objective].init_method
