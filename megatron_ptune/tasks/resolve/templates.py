"""Completing a config's tasks: what follows from each entry by itself."""

from collections.abc import Sequence

from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.template import FIRST_MARKER, Template
from megatron_ptune.config.specs.template_syntax import Marker
from megatron_ptune.config.task import TURN_KEYS, TaskConfig
from megatron_ptune.config.yaml_io import check_settings
from megatron_ptune.tasks.checks.templates import (
    check_chat,
    check_chat_format,
    check_objective,
    check_template,
)
from megatron_ptune.tasks.objective import OBJECTIVES, Objective, option_keys
from megatron_ptune.utils.errors import UserError

_DEEP_CONVERSATION_TOKENS = 64


def complete_templates(tasks: Sequence[TaskConfig], origin: str) -> tuple[TaskConfig, ...]:
    """Return the tasks, each checked by itself and with the defaults that follow from it."""
    completed = []
    for index, task in enumerate(map(_without_null_options, tasks)):
        place = f"model.task_templates[{index}]."
        try:
            check_objective(task)
            objective = OBJECTIVES[task.objective]
            options = check_settings(objective.options, task.options, origin, place)
            completed.append(_complete(task.with_values(options.model_dump()), objective))
        except SettingError as error:
            stop = "" if str(error)[-1] in ".?" else "."
            raise UserError(f"{origin}: {place}{error.key}: {error}{stop}") from None
    return tuple(completed)


def with_leading_marker(task: TaskConfig) -> TaskConfig:
    """Return the task with a marker at its template's start, unless it has one."""
    if task.prompt_template is None or "<|VIRTUAL_PROMPT_" in task.prompt_template:
        return task
    return task.with_values({"prompt_template": FIRST_MARKER + task.prompt_template.lstrip(" ")})


def with_conversation_length(task: TaskConfig) -> TaskConfig:
    """Return a conversation's task with a longer deep prompt, which costs it almost nothing."""
    is_open = task.total_virtual_tokens is None and not task.virtual_token_splits
    if is_open and task.messages_field is not None and task.objective == "generation":
        return task.with_values({"total_virtual_tokens": _DEEP_CONVERSATION_TOKENS})
    return task


def _without_null_options(task: TaskConfig) -> TaskConfig:
    """Drop the null options that older runs wrote. An unknown key stays, to be refused."""
    nulls = {key for key in option_keys() if task.options.get(key) is None}
    return TaskConfig.model_validate(task.model_dump(exclude_unset=True, exclude=nulls))


def _complete(task: TaskConfig, objective: Objective) -> TaskConfig:
    task = objective.complete(task)
    objective.check_metric_suits(TaskRequest.of(task))
    if objective.prompt_replaces:
        task = with_leading_marker(task)
    check_chat(task, objective)
    task = _with_chat_marker(task)
    check_chat_format(task)
    markers = sum(isinstance(part, Marker) for part in Template.of(task).parts)
    total, splits = task.total_virtual_tokens, task.virtual_token_splits
    if markers == 1 and not splits:
        splits = (objective.virtual_tokens if total is None else total,)
    check_template(task, splits, objective)
    return task.with_values({"virtual_token_splits": splits, "total_virtual_tokens": sum(splits)})


def _with_chat_marker(task: TaskConfig) -> TaskConfig:
    """Return a chat with its marker before the system turn, unless a turn has one."""
    if task.prompt_template is not None:
        return task
    turns = [part for key in TURN_KEYS for part in Template.of(task).parsed(key)]
    has_virtual_tokens = task.virtual_token_splits or task.total_virtual_tokens != 0
    if has_virtual_tokens and not any(isinstance(part, Marker) for part in turns):
        return task.with_values({"before_system": FIRST_MARKER + (task.before_system or "")})
    return task
