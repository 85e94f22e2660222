"""The settings that the user leaves to a run. A resumed run has what it chose for them before."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from megatron_ptune.config.optimizer import OptimizerName
from megatron_ptune.config.schema import Config
from megatron_ptune.config.specs.hyperparameters import PromptInit
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.data.tokenization.chat_template import is_pinned_from
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.manifest import newer_release_error
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.restore import decoding_over
from megatron_ptune.utils.errors import UserError


class OpenSettings:
    """The value of each setting that a run may choose: the user's, or else its checkpoint's."""

    def __init__(self, config: Config, resumed: Checkpoint | None) -> None:
        self._config, self._model, self.resumed = config, config.model, resumed
        self._before: dict[str, Any] = {}
        self.chosen: set[str] = set()
        """The keys that the run chooses for itself, or has chosen before."""
        self.earlier_tasks: dict[str, TaskSpec] = {}
        if resumed is not None:
            self._before = resumed.state.identity.settings
            self.chosen = set(resumed.state.identity.chosen)
            self.earlier_tasks = {name: task.spec for name, task in resumed.archive.tasks.items()}

    def take(self, key: str) -> Any:
        """Returns the user's value, or the run's first choice, or None if it is still to choose.

        The first choice stands, since rules read the precision and the run's length, which may
        change.
        """
        if (given := self._config.value_of(key)) is not None:
            return given
        earlier = self._before.get(key) if key in self.chosen else None
        self.chosen.add(key)
        return earlier

    def optimizer(self) -> OptimizerName | None:
        """Returns the optimiser that the user names, or else the one that the run has had."""
        key, named = "model.optim.name", self._model.optim.named_optimizer
        if self.resumed is None:
            if named is None:
                self.chosen.add(key)
            return named
        earlier: OptimizerName = self._before[key]
        if earlier not in get_args(OptimizerName):
            raise newer_release_error(Path(self._config.run_folder), f"the optimiser {earlier!r}")
        # Another method may not take that optimiser, and is to be refused as the change that it is.
        if self._model.virtual_prompt_style != self._before["model.virtual_prompt_style"]:
            return named
        return named or earlier

    def split_seed(self) -> int:
        if "split_seed" in self._model.model_fields_set:
            return self._model.split_seed
        return int(self._before.get("model.split_seed", self._model.split_seed))

    def group_size(self, usual: int) -> int:
        """Returns the most rows with a long common start that an epoch puts together."""
        if self.resumed is not None:
            usual = self._before.get("model.data.group_size") or 1
        return self._model.data.group_size or usual

    def per_task(self) -> bool:
        """Returns whether tasks are scaled and clipped one by one."""
        model, usual = self._model, not self._model.has_prompt_encoder
        if model.optim.per_task and model.has_prompt_encoder:
            raise UserError("model.optim.per_task: the tasks share an encoder. Leave it out.")
        if self.resumed is not None:
            usual = bool(self._before.get("model.optim.per_task"))
        return usual if model.optim.per_task is None else model.optim.per_task

    def revision(self) -> str | None:
        """Returns the backbone's revision on the hub."""
        name, given = self._model.language_model_path, self._model.language_model_revision
        if self.resumed is None:
            return given
        return self.resumed.archive.backbone.revision_for(name, given)

    def earlier_init(self, task: str) -> PromptInit | None:
        """Returns how the run first initialised a task's prompt."""
        if list(self._model.new_tasks) != self._before.get("model.new_tasks"):
            return None
        methods = self._before["model.prompt_tuning.new_prompt_init_methods"]
        texts = self._before["model.prompt_tuning.new_prompt_init_text"]
        if not len(methods) == len(texts) == len(self._model.new_tasks):
            return None
        number = self._model.new_tasks.index(task)
        return None if methods[number] == "auto" else PromptInit(methods[number], texts[number])

    def task_defaults(self, fresh: TaskDefaults) -> TaskDefaults:
        """Returns the defaults that a new run would have, with this run's own in their place."""
        if self.resumed is None:
            return fresh
        earlier, row_format = self.resumed.archive.defaults, fresh.row_format
        if self._model.data.tokenization_version is None:
            row_format = replace(row_format, split_at_markers=earlier.row_format.split_at_markers)
        decoding = fresh.decoding
        if self._model.restore_path is not None:
            decoding = decoding_over(earlier.decoding, decoding)
        return replace(fresh, row_format=row_format, decoding=decoding)

    def request(self, task: TaskRequest) -> TaskRequest:
        """Returns the task with what the run has made of its open keys."""
        if task.name not in self.earlier_tasks:
            return task
        earlier = self.earlier_tasks[task.name]
        options = OBJECTIVES[task.objective].resumed_options(task, earlier)
        task, before = (
            task.with_visibility(earlier.template.visible_beyond_window),
            earlier.template,
        )
        template = task.template
        if not template.virtual_tokens and options != task.options:
            template = replace(template, virtual_token_splits=before.virtual_token_splits)
        if _is_same_chat(template, before):  # a chat template may write today's date
            chat_format, source = before.chat_format, before.chat_template
            template = replace(template, chat_format=chat_format, chat_template=source)
        return replace(task, template=template, options=options)


def _is_same_chat(given: Template, earlier: Template) -> bool:
    if not given.is_chat or given.chat_format:
        return False
    source = given.chat_template
    has_same_source = source is None or is_pinned_from(earlier.chat_template, source)
    return has_same_source and (given.system is None) == (earlier.system is None)
