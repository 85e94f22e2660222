"""Checks of a config's tasks against each other, the run's method and the backbone."""

from collections import Counter
from collections.abc import Sequence

from megatron_ptune.config.prompt_methods import InitMethod
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import parse_setting
from megatron_ptune.config.specs.template_syntax import Marker
from megatron_ptune.config.task import is_template_key
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, suggest


def check_task_names(model: ModelConfig, names: Sequence[str]) -> None:
    """Raise UserError unless there are tasks, each named once and each with a template."""
    if not names:
        raise UserError("model.task_templates is empty. Add a task with a prompt_template.")
    listed_names = [task.taskname for task in model.task_templates]
    for key, listed in (("task_templates", listed_names), ("new_tasks", model.new_tasks)):
        for name, count in Counter(listed).items():
            if count > 1:
                raise UserError(f"model.{key} has the task {name!r} {count} times. Keep one.")
    for name in model.new_tasks:
        if name not in names:
            raise UserError(f"model.new_tasks: {name!r} has no template. {suggest(name, names)}")


def check_trainable(model: ModelConfig, task: TaskRequest) -> None:
    """Raise UserError unless the run's method can train the task, or score it untuned."""
    objective = OBJECTIVES[task.objective]
    for key in objective.code_options:
        if (name := task.options[key] or "").startswith(":"):
            raise UserError(
                f"An archive runs no code, so name the {key} of {task.name!r} again, as "
                f"FILE.py{name}. With --from, --reward does so."
            )
    if not model.has_prompt:
        if objective.has_head and model.lora is None:
            raise UserError(
                f"The task {task.name!r} cannot be scored untuned, since its head is trained. "
                "For a linear probe, train it with total_virtual_tokens: 0."
            )
        return
    is_a_probe = objective.has_head and model.virtual_prompt_style == "prompt-tuning"
    is_length_open = not objective.virtual_tokens
    if not (task.template.virtual_tokens or is_a_probe or is_length_open):
        raise UserError(
            f"The task {task.name!r} has no virtual tokens to train. Start its "
            "prompt_template with <|VIRTUAL_PROMPT_0|> and set total_virtual_tokens (try 20). "
            "For model.lora alone, set model.virtual_prompt_style=no-prompts."
        )
    if model.is_deep and not _has_only_leading_markers(task):
        raise UserError(
            f"The task {task.name!r} has a marker after its start, but a deep prompt "
            "precedes the whole input. Keep one marker, at the very start, or none."
        )


def check_init(model: ModelConfig, task: TaskRequest, method: InitMethod, text: str | None) -> None:
    """Raise UserError unless the task's prompt can start by that method."""
    prompt = f"The prompt of {task.name!r}"
    if method == "task" and task.init_from_task is None:
        raise UserError(f"{prompt} starts from a task. Name it in init_from_task.")
    if method != "task" and task.init_from_task not in (None, task.name):
        raise UserError(
            f"{prompt} has init_from_task, so its entry in "
            f"model.prompt_tuning.new_prompt_init_methods must be task, not {method}."
        )
    owners = [name for name, x in OBJECTIVES.items() if x.init_method == method != "auto"]
    if owners and task.objective not in owners:
        raise UserError(f"{prompt} has no {method} to start from. Use text, or {owners[0]}.")
    if method == "random" and model.is_deep:
        raise UserError(
            f"{prompt} cannot start at random: {model.method} starts from real tokens. Use vocab "
            "or text in model.prompt_tuning.new_prompt_init_methods."
        )
    if method == "text" and not (text and text.strip()):
        raise UserError(
            f"{prompt} starts from text, but has none. Give it in "
            "model.prompt_tuning.new_prompt_init_text."
        )


def check_backbone_suits(task: TaskRequest | TaskSpec, backbone: Backbone) -> None:
    """Raise UserError unless the backbone can have the task's objective and its template."""
    architecture, name, template = backbone.architecture, task.name, task.template
    suited = [key for key, x in OBJECTIVES.items() if x.generates == architecture.generates]
    if task.objective not in suited:
        *others, last = suited
        listed = f"{', '.join(others)} or {last}" if others else last
        raise UserError(
            f"The task {name!r} has the objective {task.objective}, but on {backbone.folder.name} "
            f"it must be {listed}."
        )
    if template.is_chat and architecture.has_encoder:
        raise UserError(f"T5 has no chat. Give the task {name!r} a prompt_template.")
    needs_answer = architecture.has_encoder and OBJECTIVES[task.objective].learns_answers
    if needs_answer and template.answer_field is None:
        raise UserError(
            f"The task {name!r} has no answer_field, which T5's decoder needs. Name the field that "
            "ends its template."
        )


def check_choices_are_listed(task: TaskRequest) -> None:
    """Raise UserError for `choices: auto`, where there are no training rows."""
    if task.finds_choices:
        raise UserError("choices: auto reads the training answers. At inference, list the choices.")


def _has_only_leading_markers(task: TaskRequest) -> bool:
    for key, text in task.options.items():
        if is_template_key(key) and Marker(0) in parse_setting(key, (text or "").strip(" "))[1:]:
            return False
    return task.template.starts_with_its_only_marker
