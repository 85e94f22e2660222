"""One entry of `model.task_templates`."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, JsonValue, field_validator, model_validator

from megatron_ptune.config.section import (
    AnswerLength,
    Name,
    Names,
    Section,
    VirtualTokens,
    check_keys,
)

AnswerFormat = Literal["text", "any_of", "json"]
AssistantTurns = Literal["all", "last"]
Metric = Annotated[
    Literal[
        "accuracy",
        "macro_f1",
        "token_f1",
        "bleu",
        "rouge",
        "valid_json",
        "field_accuracy",
        "label_f1",
        "call_accuracy",
        "entity_f1",
        "mrr",
    ],
    BeforeValidator(lambda name: "macro_f1" if name == "f1" else name),
]

TURN_KEYS = ("before_system", "system", "before_user", "user")
CHAT_KEYS = (
    *TURN_KEYS,
    "chat_format",
    "messages_field",
    "assistant_turns",
    "chat_template",
    "chat_template_kwargs",
)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def is_template_key(key: str) -> bool:
    """Returns whether a key's value is in the template syntax, and so decides a row's tokens."""
    return key.endswith("_template") or key in (*TURN_KEYS, "chat_format")


class TaskConfig(Section):
    """A task as the user wrote it. Any other keys are its objective's options."""

    model_config = ConfigDict(extra="allow")

    taskname: Name
    former_name: Name | None = None
    objective: Name = "generation"
    prompt_template: str | None = None
    system: str | None = None
    user: str | None = None
    before_system: str | None = None
    before_user: str | None = None
    chat_format: str | None = None
    messages_field: Name | None = None
    assistant_turns: AssistantTurns = "all"
    chat_template: str | None = None
    chat_template_kwargs: dict[Name, JsonValue] | None = None
    total_virtual_tokens: VirtualTokens | None = None
    virtual_token_splits: tuple[VirtualTokens, ...] = ()
    visible_beyond_window: bool = False
    answer_field: Name | None = None
    answer_format: AnswerFormat = "text"
    answer_pattern: Name | None = None
    empty_answer: Name | None = None
    label_map: dict[Name, Name] | None = None
    answer_only_loss: bool = True
    truncate_field: Name | None = None
    main_fields: Names | None = None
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
        """Report a misspelt `taskname` as that, before it is reported as missing."""
        if isinstance(settings, dict) and "taskname" not in settings:
            similar = [key for key in settings if get_close_matches(str(key).lower(), ["taskname"])]
            check_keys(similar, cls.model_fields)
        return settings

    @field_validator("label_map", mode="before")
    @classmethod
    def _names_in_order(cls, names: Any) -> Any:
        return dict(enumerate(names)) if isinstance(names, list | tuple) else names

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _switches_as_typed(cls, options: Any) -> Any:
        """Convert switches, since our YAML keeps `False` as text, which Jinja takes for true."""
        if not isinstance(options, dict):
            return options
        return {key: _SWITCHES.get(str(x).lower(), x) for key, x in options.items()}

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def listed_choices(self) -> tuple[str, ...]:
        return self.choices if isinstance(self.choices, tuple) else ()

    @property
    def is_chat(self) -> bool:
        return self.user is not None or self.messages_field is not None
