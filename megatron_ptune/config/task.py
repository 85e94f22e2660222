"""One entry of `model.task_templates`."""

import re
from typing import Literal, Self

from pydantic import model_validator

from megatron_ptune.config.inference import Metric
from megatron_ptune.config.section import Count, Name, Names, Section, SettingError, Size
from megatron_ptune.specs.template import Field, Marker, Part, Text, fill_slots, parse_template
from megatron_ptune.utils.errors import counted, suggest

_TURN_KEYS = ("before_system", "system", "before_user", "user")
TEMPLATE_KEYS = ("prompt_template", *_TURN_KEYS, "chat_format", "document_template")
SHAPING_KEYS = (
    *TEMPLATE_KEYS,
    "objective",
    "virtual_token_splits",
    "answer_field",
    "truncate_field",
)
"""What decides the tokens that a prompt is tuned among."""

Depth = Literal["input", "layers", "decoder"]
"""Where virtual tokens act: as input vectors, or as keys and values in all or decoder layers."""

FIRST_MARKER = "<|VIRTUAL_PROMPT_0|>"

QUERY, DOCUMENT, POSITIVE, NEGATIVES = "query", "document", "pos_doc", "neg_doc"

Objective = Literal["generation", "classification", "token-classification", "retrieval"]
METRICS_OF: dict[Objective, tuple[Metric, ...]] = {
    "generation": ("accuracy", "macro_f1", "token_f1", "bleu", "rouge"),
    "classification": ("accuracy", "macro_f1"),
    "token-classification": ("entity_f1", "accuracy"),
    "retrieval": ("mrr",),
}

_VIRTUAL_TOKENS = 20
_BARE_CHAT = "{before_system}{system}{before_user}{user}{answer}"


class TaskConfig(Section):
    taskname: Name
    objective: Objective = "generation"
    prompt_template: str | None = None
    document_template: str | None = None
    num_hard_negatives: Count | None = None
    system: str | None = None
    user: str | None = None
    before_system: str | None = None
    before_user: str | None = None
    chat_format: str | None = None
    total_virtual_tokens: Count = 0
    virtual_token_splits: list[Count] = []
    answer_field: Name | None = None
    answer_only_loss: bool = True
    truncate_field: Name | None = None
    init_from_task: Name | None = None
    train_ds: Names = []
    validation_ds: Names = []
    test_ds: Names = []
    validation_metric: Metric | None = None
    tokens_to_generate: Size | None = None
    choices: Literal["auto"] | list[Name] | None = None

    @property
    def choice_list(self) -> list[str]:
        return self.choices if isinstance(self.choices, list) else []

    @property
    def has_head(self) -> bool:
        return self.objective in ("classification", "token-classification")

    def labels_in(self, answer: str) -> list[str]:
        return answer.split() if self.objective == "token-classification" else [answer]

    @property
    def is_chat(self) -> bool:
        return self.user is not None

    @property
    def parts(self) -> list[Part]:
        """A chat's are whole only once its `chat_format` has been read from the backbone."""
        if not self.is_chat:
            parts, answer = self._parsed("prompt_template"), Field(self.answer_field or "")
            # An answer that is not written has no place in the template.
            return parts if self.objective == "generation" or answer in parts else [*parts, answer]
        slots = {key: self._parsed(key) for key in _TURN_KEYS}
        slots["answer"] = [Field(self.answer_field or "")]
        try:
            return fill_slots(self.chat_format or _BARE_CHAT, slots)
        except ValueError as error:
            raise SettingError("chat_format", str(error)) from None

    @property
    def summary(self) -> str:
        """The templates that the user wrote."""
        turns = (f"{key}: {text}" for key in _TURN_KEYS if (text := getattr(self, key)))
        return self.prompt_template or " | ".join(turns)

    @property
    def _main_key(self) -> str:
        return "user" if self.is_chat else "prompt_template"

    @property
    def _tokens_asked_for(self) -> int:
        is_given = "total_virtual_tokens" in self.model_fields_set
        return self.total_virtual_tokens if is_given else _VIRTUAL_TOKENS

    @property
    def starts_with_its_only_marker(self) -> bool:
        """A chat's BOS does not count."""
        first = self._parsed("before_system" if self.is_chat else "prompt_template")[:1]
        is_late_in_documents = Marker(0) in self._parsed("document_template")[1:]
        return (
            first == [Marker(0)]
            and len(self.virtual_token_splits) == 1
            and not is_late_in_documents
        )

    def _parsed(self, key: str) -> list[Part]:
        text = getattr(self, key) or ""
        try:
            return parse_template(text if self.is_chat else text.strip(" "))
        except ValueError as error:
            raise SettingError(key, str(error)) from None

    @model_validator(mode="after")
    def _fits_its_template(self) -> Self:
        self._settle_objective()
        self._settle_kind()
        parts = self.parts
        markers = sorted(part.index for part in parts if isinstance(part, Marker))
        if markers != list(range(len(markers))):
            raise SettingError(
                self._main_key, f"the markers are numbered {markers}. Number them from 0, each once"
            )
        self._settle_virtual_tokens(len(markers))
        self._check_fields(parts)
        return self

    def _settle_objective(self) -> None:
        objective = self.objective
        if self.validation_metric not in (None, *METRICS_OF[objective]):
            raise SettingError(
                "validation_metric", f"should be one of: {', '.join(METRICS_OF[objective])}"
            )
        unread = [] if objective == "retrieval" else ["document_template", "num_hard_negatives"]
        unread += [] if objective == "generation" else [*_TURN_KEYS, "tokens_to_generate"]
        unread += {"token-classification": ["truncate_field"], "retrieval": ["choices"]}.get(
            objective, []
        )
        if keys := self.changed(*unread):
            raise SettingError(keys[0], f"is not for the objective {objective}. Leave it out")
        if objective == "generation":
            return
        if not self.answer_only_loss:
            raise SettingError("answer_only_loss", f"is not for {objective}. Leave it out")
        self.validation_metric = self.validation_metric or METRICS_OF[objective][0]
        if objective == "retrieval":
            self._settle_retrieval()
            return
        self.choices = self.choices or "auto"
        if self.answer_field is None:
            raise SettingError("answer_field", "is missing. Name the field that has the label")
        inputs = [x for x in self.parts if isinstance(x, Field) and x.name != self.answer_field]
        if not inputs or (objective == "token-classification" and len(inputs) > 1):
            raise SettingError("prompt_template", "should have one {field}: the text, or the words")

    def _settle_retrieval(self) -> None:
        template = self.prompt_template = self.prompt_template or f"{FIRST_MARKER}{{{QUERY}}}"
        if self.truncate_field not in (None, QUERY):
            raise SettingError("truncate_field", "is not needed: long texts are cut. Leave it out")
        self.answer_field, self.truncate_field = self.answer_field or POSITIVE, QUERY
        self.document_template = self.document_template or template.replace(
            f"{{{QUERY}}}", f"{{{DOCUMENT}}}"
        )
        parts = {key: self._parsed(key) for key in ("prompt_template", "document_template")}
        markers = [part for part in parts["prompt_template"] if isinstance(part, Marker)]
        for (key, own), name in zip(parts.items(), (QUERY, DOCUMENT), strict=True):
            if [part for part in own if isinstance(part, Field)] != [Field(name)]:
                raise SettingError(key, f"should have {{{name}}} once, and no other field")
            if any(isinstance(part, Marker) and part not in markers for part in own):
                raise SettingError(key, "has a marker that prompt_template has not. Leave it out")

    def _settle_kind(self) -> None:
        chat_keys = self.changed(*_TURN_KEYS, "chat_format")
        if self.prompt_template is not None:
            if chat_keys:
                raise SettingError(chat_keys[0], "is for a chat. Leave it or prompt_template out")
            return
        if not self.is_chat:
            key = "user" if chat_keys else "prompt_template"
            raise SettingError(key, "is required: give a prompt_template, or for a chat a user")
        if self.answer_field is None:
            raise SettingError("answer_field", "is missing. Name the field of the assistant's turn")
        turns = [part for key in _TURN_KEYS for part in self._parsed(key)]
        if Field(self.answer_field) in turns:
            raise SettingError(
                "answer_field", "is the assistant's turn. Take it out of the other turns"
            )
        has_virtual_tokens = self.virtual_token_splits or self._tokens_asked_for
        if has_virtual_tokens and not any(isinstance(part, Marker) for part in turns):
            self.before_system = f"{FIRST_MARKER}{self.before_system or ''}"
        for key in (*self.changed(*_TURN_KEYS), "answer") if self.chat_format else ():
            if not re.search(rf"\{{{key}[.}}]", self.chat_format or ""):
                raise SettingError("chat_format", f"has no {{{key}}}. Leave chat_format out")

    def _settle_virtual_tokens(self, markers: int) -> None:
        total, splits = self.total_virtual_tokens, self.virtual_token_splits
        if total and not markers:
            raise SettingError(
                "prompt_template",
                f"has no place for its {counted(total, 'virtual token')}. "
                f"Start it with {FIRST_MARKER}",
            )
        if markers == 1 and not splits:
            splits = [self._tokens_asked_for]
        if len(splits) != markers:
            raise SettingError(
                "virtual_token_splits",
                f"is {splits}, but the template has {counted(markers, 'marker')}. "
                "Give one length for each marker",
            )
        if total and sum(splits) != total:
            raise SettingError(
                "virtual_token_splits",
                f"adds up to {sum(splits)}, but total_virtual_tokens is {total}. Make them equal",
            )
        self.total_virtual_tokens, self.virtual_token_splits = sum(splits), splits

    def _check_fields(self, parts: list[Part]) -> None:
        fields = [part.name for part in parts if isinstance(part, Field)]
        if not fields:
            raise SettingError(self._main_key, "has no {field} for a row to fill")
        for key in ("answer_field", "truncate_field"):
            name = getattr(self, key)
            if name is not None and name not in fields:
                raise SettingError(key, f"the template has no {{{name}}}. {suggest(name, fields)}")
        if self.choices == [] or not all(choice == choice.strip() for choice in self.choice_list):
            raise SettingError("choices", "should be auto, or answers without spaces at their ends")
        if self.answer_field is None:
            if keys := self.changed("choices", "validation_metric"):
                raise SettingError(keys[0], "needs an answer_field")
            if self.answer_only_loss:
                raise SettingError(
                    "answer_field",
                    f"is missing. Name the field to predict ({fields[-1]}?), or set "
                    "answer_only_loss: false to learn the whole text",
                )
            return
        after_answer = parts[parts.index(Field(self.answer_field)) + 1 :]
        if not all(isinstance(part, Text) for part in after_answer):
            raise SettingError(
                "chat_format" if self.is_chat else "prompt_template",
                f"has a field or marker after the answer. Put {{{self.answer_field}}} last",
            )
        if self.truncate_field == self.answer_field:
            raise SettingError("truncate_field", "is the answer, which is never cut. Name another")
