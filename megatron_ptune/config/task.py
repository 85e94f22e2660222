"""One entry of `model.task_templates`."""

from typing import Literal, Self

from pydantic import model_validator

from megatron_ptune.config.inference import Metric
from megatron_ptune.config.section import Count, Name, Names, Section, SettingError, Size
from megatron_ptune.config.template import Field, Marker, Part, Text, parse_template
from megatron_ptune.errors import counted, suggest


class TaskConfig(Section):
    taskname: Name
    prompt_template: str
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
    def parts(self) -> list[Part]:
        return parse_template(self.prompt_template)

    @model_validator(mode="after")
    def _fits_its_template(self) -> Self:
        try:
            parts = self.parts
        except ValueError as error:
            raise SettingError("prompt_template", str(error)) from None
        self._settle_virtual_tokens(sum(isinstance(part, Marker) for part in parts))
        self._check_fields(parts)
        return self

    def _settle_virtual_tokens(self, markers: int) -> None:
        total, splits = self.total_virtual_tokens, self.virtual_token_splits
        if total and not markers:
            raise SettingError(
                "prompt_template",
                f"has no place for its {counted(total, 'virtual token')}. "
                "Start it with <|VIRTUAL_PROMPT_0|>",
            )
        if markers == 1 and not splits:
            splits = [total]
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
            raise SettingError("prompt_template", "has no {field} for a row to fill")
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
                "prompt_template",
                f"has a field or marker after the answer. Put {{{self.answer_field}}} last",
            )
        if self.truncate_field == self.answer_field:
            raise SettingError("truncate_field", "is the answer, which is never cut. Name another")
