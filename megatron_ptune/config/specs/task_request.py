"""A task as a run asks for it, before the backbone and the rows settle its spec."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from megatron_ptune.config.prompt_methods import InitMethod
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.task import TaskConfig

Split = Literal["train_ds", "validation_ds", "test_ds"]

SPLITS: tuple[Split, ...] = get_args(Split)


@dataclass(frozen=True, kw_only=True)
class TaskRequest:
    """What planning knows of a task, which comes from the config or is a stored one."""

    name: str
    objective: str
    template: Template
    options: Mapping[str, Any]
    choices: tuple[str, ...]
    finds_choices: bool = False
    """Whether its choices are to be the training answers, as with `choices: auto`."""
    main_fields: tuple[str, ...] | None
    validation_metric: str | None
    tokens_to_generate: int | None
    is_visibility_open: bool = False
    """Whether the template's `visible_beyond_window` is still to be chosen."""
    files: Mapping[Split, tuple[str, ...]]
    """Its own files, beside those that all tasks share."""
    init_from_task: str | None = None
    init_method: InitMethod = "auto"
    init_text: str | None = None

    @classmethod
    def of(cls, task: TaskConfig) -> Self:
        """Returns the request that a checked entry of `model.task_templates` makes."""
        return cls(
            name=task.taskname,
            objective=task.objective,
            template=Template.of(task),
            options=task.options,
            choices=task.listed_choices,
            finds_choices=task.choices == "auto",
            main_fields=task.main_fields,
            validation_metric=task.validation_metric,
            tokens_to_generate=task.tokens_to_generate,
            is_visibility_open="visible_beyond_window" not in task.model_fields_set,
            files={split: getattr(task, split) for split in SPLITS},
            init_from_task=task.init_from_task,
        )

    @classmethod
    def again(cls, task: TaskSpec, files: Mapping[Split, tuple[str, ...]]) -> Self:
        """Returns the request to go on tuning a stored task, which no config's check sees."""
        return cls(
            name=task.name,
            objective=task.objective,
            template=task.template,
            options=task.options,
            choices=task.choices,
            main_fields=task.main_fields,
            validation_metric=task.validation_metric,
            tokens_to_generate=task.tokens_to_generate,
            files=files,
        )

    @property
    def has_choices(self) -> bool:
        return self.finds_choices or bool(self.choices)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Returns the request with other values for some of its objective's keys."""
        return replace(self, options={**self.options, **options})

    def with_visibility(self, visible: bool) -> Self:
        """Returns the request with this `visible_beyond_window`, unless it has one already."""
        if not self.is_visibility_open:
            return self
        template = replace(self.template, visible_beyond_window=visible)
        return replace(self, template=template, is_visibility_open=False)
