"""One entry of `model.task_templates`."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, model_validator

from megatron_ptune.config.section import (
    AnswerLength,
    Name,
    Names,
    Section,
    VirtualTokens,
    check_keys,
)

Metric = Annotated[
    Literal["accuracy", "macro_f1", "token_f1", "bleu", "rouge", "entity_f1", "mrr"],
    BeforeValidator(lambda name: "macro_f1" if name == "f1" else name),
]

TURN_KEYS = ("before_system", "system", "before_user", "user")


def is_template_key(key: str) -> bool:
    """Whether its value is written in the template syntax, and so decides a row's tokens."""
    return key.endswith("_template") or key in (*TURN_KEYS, "chat_format")


class TaskConfig(Section):
    """Any other keys are the options of its objective, which checks them."""

    model_config = ConfigDict(extra="allow")

    taskname: Name
    objective: Name = "generation"
    prompt_template: str | None = None
    system: str | None = None
    user: str | None = None
    before_system: str | None = None
    before_user: str | None = None
    chat_format: str | None = None
    total_virtual_tokens: VirtualTokens | None = None
    virtual_token_splits: tuple[VirtualTokens, ...] = ()
    answer_field: Name | None = None
    answer_only_loss: bool = True
    truncate_field: Name | None = None
    init_from_task: Name | None = None
    train_ds: Names = ()
    validation_ds: Names = ()
    test_ds: Names = ()
    validation_metric: Metric | None = None
    tokens_to_generate: AnswerLength | None = None
    choices: Literal["auto"] | tuple[Name, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _taskname_is_not_misspelt(cls, settings: Any) -> Any:
        """It would be called missing before any objective saw the key that was meant for it."""
        if isinstance(settings, dict) and "taskname" not in settings:
            similar = [key for key in settings if get_close_matches(str(key).lower(), ["taskname"])]
            check_keys(similar, cls.model_fields)
        return settings

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def listed_choices(self) -> tuple[str, ...]:
        return self.choices if isinstance(self.choices, tuple) else ()

    @property
    def is_chat(self) -> bool:
        return self.user is not None
