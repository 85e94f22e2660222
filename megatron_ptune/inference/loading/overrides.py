"""The overrides of inference, and what they change in the specs that an archive stores.

A stored spec is used as it is, and only an overridden value is checked. So a later rule for
configs cannot refuse an earlier archive.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.load_schema import (
    LoadConfig,
    TaskOverrides,
    check_load_overrides,
    task_key,
)
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
from megatron_ptune.config.specs.template_syntax import field_names
from megatron_ptune.config.yaml_io import check_settings, load_settings
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.config_files.nemo_training import adapt_nemo_settings
from megatron_ptune.formats.storage.archive import Archive
from megatron_ptune.formats.storage.matching import check_tokenizer_is_stored
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.pretrained.opening import overridden_backbone
from megatron_ptune.tasks.checks.tasks import check_backbone_suits
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.pooling import PoolingObjective
from megatron_ptune.tasks.resolve.specs import resolve_task_defaults
from megatron_ptune.utils.errors import UserError, counted, suggest

_TEMPLATE_KEYS = ("truncate_field", "visible_beyond_window")


class Overrides:
    """A user's `key=value` overrides, read for one archive."""

    def __init__(self, archive: Archive, overrides: Sequence[str]) -> None:
        self._archive = archive
        self._of_tasks: dict[int, list[str]] = {}
        others = []
        for override in check_load_overrides(overrides):
            key, separator, value = override.partition("=")
            if found := task_key(key):
                number, own_key = found
                self._of_tasks.setdefault(number, []).append(own_key + separator + value)
            else:
                others.append(override)
        if max(self._of_tasks, default=0) >= len(archive.tasks):
            raise UserError(
                f"model.task_templates: the archive has {counted(len(archive.tasks), 'task')}, "
                "numbered from 0."
            )
        self.keys = {override.partition("=")[0].removeprefix("model.") for override in others}
        """The keys of `model` that are overridden, if only with null."""
        self.config = _load_config(archive, others)
        check_tokenizer_is_stored(self.config.model.tokenizer, archive)

    def tasks(self, backbone: Backbone, tokenizer: Tokenizer) -> list[TaskSpec]:
        """Returns the archive's tasks, as they run on that backbone."""
        stored = [task.spec for task in self._archive.tasks.values()]
        distinct = set(map(TaskDefaults.of, stored))
        overridden = {x: self.defaults(x, backbone, tokenizer) for x in distinct}
        tasks = []
        for number, task in enumerate(stored):
            check_backbone_suits(task, backbone)
            task = task.with_defaults(overridden[TaskDefaults.of(task)])
            if number in self._of_tasks:
                task = _overridden(task, self._of_tasks[number], f"model.task_templates[{number}]")
            tasks.append(task)
        return tasks

    def defaults(
        self, stored: TaskDefaults, backbone: Backbone, tokenizer: Tokenizer
    ) -> TaskDefaults:
        """Returns a task's or the archive's lengths and decoding, with the overrides."""
        model = self.config.model
        lengths = model.data if "data.max_seq_length" in self.keys else stored.row_format
        # The backbone may have fewer positions than that length, and only T5 has a decoder's.
        data = DataConfig(max_seq_length=lengths.max_seq_length)
        fitting = resolve_task_defaults(model, data, backbone, tokenizer).row_format.max_seq_length
        source = model if "decoder_seq_length" in self.keys else stored
        row_format = replace(stored.row_format, max_seq_length=fitting)
        return TaskDefaults(row_format, self._decoding(stored.decoding), source.decoder_seq_length)

    def _decoding(self, stored: InferenceConfig) -> InferenceConfig:
        model = self.config.model
        if "inference" in self.keys and "inference" not in model.model_fields_set:
            return model.inference  # null asks for the defaults
        if given := model.inference.model_dump(exclude_unset=True):
            merged = stored.model_dump() | given
            return check_settings(InferenceConfig, merged, "config", "model.inference.")
        return stored


def _load_config(archive: Archive, overrides: Sequence[str]) -> LoadConfig:
    names = {"language_model_path": archive.backbone.name, "speech_encoder": archive.speech_encoder}
    given = as_literal({"model": names})
    config = load_settings(
        LoadConfig, given, overrides, "config", adapt_nemo_settings, overridden_backbone
    )
    model = config.model
    revision = archive.backbone.revision_for(
        model.language_model_path, model.language_model_revision
    )
    return config.with_values({"model.language_model_revision": revision})


def _overridden(task: TaskSpec, overrides: Sequence[str], place: str) -> TaskSpec:
    given = load_settings(TaskOverrides, {}, overrides, place)
    for key in (override.partition("=")[0] for override in overrides):
        value, is_of_template = getattr(given, key), key in _TEMPLATE_KEYS
        if key == REWARD_FUNCTION:
            task = _with_reward(task, value, place)
            continue
        if (task.objective, key) == ("retrieval", "main_fields"):
            value = value or ()  # its default, since a file may hold only documents
        if value == getattr(task.template if is_of_template else task, key):
            continue
        if problem := _problem_with(task, key, value):
            raise UserError(f"{place}.{key}: {problem}")
        if is_of_template:
            task = replace(task, template=replace(task.template, **{key: value}))
        else:
            task = replace(task, **{key: value})
    return task


def _with_reward(task: TaskSpec, name: str | None, place: str) -> TaskSpec:
    objective = OBJECTIVES[task.objective]
    if REWARD_FUNCTION not in task.options:
        raise UserError(f"{place}.{REWARD_FUNCTION}: is not for the objective {task.objective}.")
    if name and name not in objective.metrics and not name.rpartition(":")[0]:
        raise UserError(f"{place}.{REWARD_FUNCTION}: should be FILE.py:NAME, or a metric.")
    return replace(task, options={**task.options, REWARD_FUNCTION: name})


def _problem_with(task: TaskSpec, key: str, value: Any) -> str | None:
    """Returns why the task cannot take another value for that key, or else None."""
    objective, template = OBJECTIVES[task.objective], task.template
    if isinstance(objective, PoolingObjective):
        is_fixed = (task.objective, key) == ("retrieval", "truncate_field")
        if is_fixed or key in ("tokens_to_generate", *objective.unused_keys):
            return f"is not for the objective {task.objective}. Leave it out."
    if key == "choices" and objective.has_head:
        return f"the choices of {task.name!r} are its head's, and cannot change."
    if key == "choices" and objective.learns_answers and not template.has_answer:
        return "needs an answer_field."
    if key == "truncate_field" and template.messages_field is not None:
        return "is not for a task with a messages_field. Leave it out."
    if key == "truncate_field" and value is not None and value == template.answer_field:
        return "is the answer, which is never cut. Name another."
    if key in ("truncate_field", "main_fields") and value:
        names = field_names(template.parts)
        for name in [value] if key == "truncate_field" else value:
            if name not in names:
                return f"the template has no {{{name}}}. {suggest(name, names)}"
    return None
