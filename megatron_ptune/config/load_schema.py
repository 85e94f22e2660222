"""What can be set when a model is loaded for inference. docs/inference.md explains each key."""

import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import field_validator, model_validator

from megatron_ptune.config.data_section import DataAccessConfig
from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.section import AnswerLength, Name, Names, Section, SettingError
from megatron_ptune.config.trainer_section import MachineConfig
from megatron_ptune.utils.errors import UserError

_TASK_KEY = re.compile(r"model\.task_templates(?:\.(\d+)|\[(\d+)\])\.(\w+)")


class TaskOverrides(Section):
    """The keys of a stored task that can be overridden."""

    choices: tuple[Name, ...] = ()
    tokens_to_generate: AnswerLength | None = None
    truncate_field: Name | None = None
    main_fields: Names | None = None
    visible_beyond_window: bool = False
    reward_function: Name | None = None

    @field_validator("choices", mode="before")
    @classmethod
    def _are_listed(cls, choices: Any) -> Any:
        if choices == "auto":
            raise ValueError("auto reads the training answers. At inference, list the choices")
        return choices

    @field_validator("choices")
    @classmethod
    def _are_answers(cls, choices: tuple[str, ...]) -> tuple[str, ...]:
        if not choices or any(choice != choice.strip() for choice in choices):
            raise ValueError("should be answers without spaces at their ends")
        return choices


class LoadModelConfig(BaseModelConfig):
    """The keys of `model` that inference reads, apart from those of its tasks."""

    data: DataAccessConfig = DataAccessConfig()

    @model_validator(mode="after")
    def _has_a_backbone(self) -> Self:
        if not self.language_model_path:
            raise SettingError("language_model_path", "is required: a hub name or a folder")
        return self


class LoadConfig(Section):
    """All that can be set when a model is loaded for inference."""

    trainer: MachineConfig = MachineConfig()
    model: LoadModelConfig


def full_override(override: str) -> str:
    """Returns an override under its full key: `inference.KEY` is `model.inference.KEY`."""
    return f"model.{override}" if override.startswith("inference.") else override


def task_key(key: str) -> tuple[int, str] | None:
    """Returns the task's number and its own key, if `key` names one of `TaskOverrides`."""
    match = _TASK_KEY.fullmatch(key)
    if match is None or match[3] not in TaskOverrides.model_fields:
        return None
    return int(match[1] or match[2]), match[3]


def check_load_overrides(overrides: Sequence[str]) -> list[str]:
    """The overrides under their full keys, if inference reads them all."""
    known = {f"trainer.{key}" for key in MachineConfig.model_fields}
    known |= {f"model.{key}" for key in BaseModelConfig.model_fields}
    known |= {f"model.data.{key}" for key in DataAccessConfig.model_fields}
    full = [full_override(override) for override in overrides]
    for override in full:
        key, is_set, _ = override.partition("=")
        is_in_a_section = key.startswith(("model.inference.", "model.tokenizer."))
        if is_set and not (key in known or is_in_a_section or task_key(key)):
            raise UserError(
                f"{key} is not a setting of inference. Those are inference.*, the layout, "
                "trainer.precision, and the others in docs/inference.md."
            )
    return full
