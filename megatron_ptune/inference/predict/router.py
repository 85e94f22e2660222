"""One call's way from rows of any task to requests."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_ptune.config.inference import CONSTRAINTS, InferenceConfig
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.main_fields import check_unlabelled_file, may_have_renamed_field
from megatron_ptune.data.records import Record, task_of
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.requests import Request, RequestBuilder, merged_options
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, suggest

_READ_WITHOUT_GENERATING = ("max_batch_size", "max_batch_tokens", "add_BOS")


def check_task_is_known(task: str | None, tasks: Collection[str]) -> None:
    """Raise UserError if `task` is given and is not one of `tasks`."""
    if task is not None and task not in tasks:
        hint = suggest(task, tasks) if tasks else "A bare backbone has none."
        raise UserError(f"There is no task {task!r}. {hint}")


class RequestRouter:
    """Turns one call's rows into requests, each with the builder of its task.

    `task`, if given, is that of every row. With no `tasks`, rows are plain prompts.
    """

    def __init__(
        self,
        tasks: Mapping[str, TaskSpec],
        plain: TaskSpec,
        backbone: Backbone,
        tokenizer: Tokenizer,
        options: Mapping[str, Any],
        task: str | None = None,
    ) -> None:
        check_task_is_known(task, tasks)
        self._tasks, self._task, self._generates = tasks, task, backbone.architecture.generates
        self._plain, self._options = plain, options
        self._names = {name: spec.template.former_name for name, spec in tasks.items()}
        self._build = partial(
            RequestBuilder, options=options, backbone=backbone, tokenizer=tokenizer
        )
        self._builders: dict[str | None, RequestBuilder] = {}
        self.limits = EngineLimits.of(
            merged_options(plain if task is None else tasks[task], options)
        )
        # Where no row is decoding, a long prefill holds up nothing.
        if not self._generates and self.limits.max_step_tokens == EngineLimits.max_step_tokens:
            most_tokens = self.limits.max_sequences * backbone.architecture.max_positions
            self.limits = replace(self.limits, max_step_tokens=most_tokens)

    def builder(self, task: str | None) -> RequestBuilder:
        """Returns the request builder of a task, or with None that of plain prompts."""
        if task not in self._builders:
            self._builders[task] = self._build(self._plain if task is None else self._tasks[task])
        return self._builders[task]

    def task_of(self, record: Record) -> str | None:
        return task_of(record, self._names, self._task) if self._tasks else None

    def request_for(self, record: Record) -> Request:
        task = self.task_of(record)
        builder = self.builder(task)
        return builder.for_plain_prompt(record) if task is None else builder.for_row(record)

    def check_main_fields(self, file: str, records: Iterable[Record]) -> None:
        """Refuse good rows of which none has an input that their task depends on."""
        check_unlabelled_file(file, records, self._reachable, self.task_of)

    def may_have_renamed_field(self, record: Record) -> bool:
        task = self.task_of(record)
        return task is not None and may_have_renamed_field(self._tasks[task], record)

    @property
    def input_fields(self) -> list[str]:
        names = list[str | None](self._tasks) or [None]
        encoders = [self.builder(name).encoder for name in names]
        return list(dict.fromkeys(name for x in encoders for name in x.input_fields))

    @property
    def takes_conversations(self) -> bool:
        return any(task.template.messages_field for task in self._reachable)

    @property
    def result_fields(self) -> list[str]:
        """The fields of a `Generation` that only some tasks and options fill."""
        tasks = self._reachable
        names = [name for x in tasks for name in OBJECTIVES[x.objective].result_fields(x)]
        if any(merged_options(task, self._options).compute_logprob for task in tasks):
            names += ["tokens", "logprobs"]
        return list(dict.fromkeys(names))

    def options_without_effect(self) -> list[str]:
        """Returns a notice for each of the call's options that changes nothing."""
        sentences = []
        at_load = self._plain.decoding.enable_flash_decode
        if self._options.get("enable_flash_decode") not in (None, at_load):
            sentences.append(
                "enable_flash_decode has no effect on a call, since attention is chosen at "
                "loading. Give load() the override inference.enable_flash_decode instead."
            )
        for task in self._reachable:
            options = merged_options(task, self._options)
            sentences += options.without_effect()
            keys = [x for x in InferenceConfig.model_fields if x not in _READ_WITHOUT_GENERATING]
            if not self._generates and options.changed(*keys):
                unread = ", ".join(options.changed(*keys))
                sentences.append(f"These have no effect, since nothing is generated: {unread}.")
            elif task.choices and (keys := options.changed(*CONSTRAINTS, "num_beams")):
                sentences.append(f"{keys[0]} has no effect on {task.name!r}, which has choices.")
            add_bos = options.add_BOS
            if task.is_tuned and add_bos not in (None, task.row_format.add_bos):
                sentences.append(f"add_BOS is {add_bos}, but the prompts were tuned the other way.")
            if add_bos is not None and task.template.is_chat:
                sentences.append("add_BOS has no effect on a chat's own special tokens.")
        return list(dict.fromkeys(sentences))

    @property
    def _reachable(self) -> list[TaskSpec]:
        if self._task is not None:
            return [self._tasks[self._task]]
        return list(self._tasks.values()) or [self._plain]
