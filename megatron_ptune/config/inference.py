"""`model.inference`: the options of decoding, which a task stores and a call may override."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_ptune.config.section import (
    AnswerLength,
    Count,
    Factor,
    Integer,
    Names,
    NonNegative,
    PositiveFactor,
    Section,
    SettingError,
    Size,
    at_most,
)

CONSTRAINTS = ("json_schema", "regex")
BEAM_OPTIONS = ("num_beams", "length_penalty", "early_stopping")
SAME_ANSWERS = {
    "compute_logprob",
    "max_draft_tokens",
    "max_batch_size",
    "max_batch_tokens",
    "enable_flash_decode",
    "inference_batch_times_seqlen_threshold",
}
"""The options that decide no token."""


def _as_json_object(schema: Any) -> str:
    """Returns a schema as hashable text. Its properties keep their order, which is the answer's."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, dict):
            return json.dumps(schema, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        pass
    raise ValueError('should be a JSON object, such as {"type": "integer"}')


class InferenceConfig(Section):
    """The options of decoding."""

    greedy: bool | None = None
    temperature: Factor | None = None
    top_k: Count = 0
    top_p: Annotated[NonNegative, Field(le=1)] = 1.0
    repetition_penalty: PositiveFactor = 1.0
    seed: Integer | None = None
    num_beams: Annotated[Size, at_most(64)] = 1
    length_penalty: Annotated[NonNegative, at_most(10)] = 1.0
    early_stopping: bool = False
    tokens_to_generate: AnswerLength | None = None
    min_tokens_to_generate: Annotated[Count, at_most(1_000_000)] = 0
    end_strings: Names = ()
    json_schema: Annotated[str, BeforeValidator(_as_json_object)] | None = None
    regex: Annotated[str, Field(min_length=1)] | None = None
    add_BOS: bool | None = None  # noqa: N815 (NeMo's spelling)
    compute_logprob: bool = False
    max_draft_tokens: Annotated[Count, at_most(32)] = 7
    max_batch_size: Size = 32
    max_batch_tokens: Size = 4096
    enable_flash_decode: bool | None = None
    inference_batch_times_seqlen_threshold: Size = 512

    @model_validator(mode="wrap")
    @classmethod
    def _null_is_given_too(cls, settings: Any, validate: Callable[[Any], Self]) -> Self:
        """Count a null as given, since it takes away an option of a restored archive."""
        section = validate(settings)
        if isinstance(settings, dict):
            section.model_fields_set.update(settings)
        return section

    @model_validator(mode="after")
    def _least_is_not_more_than_most(self) -> Self:
        if self.min_tokens_to_generate > (self.tokens_to_generate or self.min_tokens_to_generate):
            raise SettingError(
                "min_tokens_to_generate", "is more than tokens_to_generate. Lower it"
            )
        return self

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        keys = self.changed(*CONSTRAINTS)
        if keys and (others := keys[1:] + self.changed("min_tokens_to_generate")):
            raise SettingError(others[0], f"cannot be used with {keys[0]}. Leave one out")
        return self

    @model_validator(mode="after")
    def _beams_alone(self) -> Self:
        others = ["sampling"] * self.samples + self.changed(*CONSTRAINTS)
        if self.num_beams > 1 and others:
            raise SettingError("num_beams", f"cannot be used with {others[0]}. Set it to 1")
        return self

    @property
    def samples(self) -> bool:
        """Whether decoding samples: if `greedy` is false, or a setting of sampling is given."""
        if self.greedy is None:
            return bool(self.changed("temperature", "top_k", "top_p")) and self.temperature != 0
        return not self.greedy and self.temperature != 0

    def without_effect(self) -> list[str]:
        keys = self.changed("top_k", "top_p", "seed")
        keys += [] if self.temperature in (None, 0, 1) else ["temperature"]
        sentences = [f"{key} has no effect on greedy decoding." for key in keys if not self.samples]
        keys = self.changed(*BEAM_OPTIONS) if self.num_beams == 1 else []
        return sentences + [f"{key} has no effect without num_beams." for key in keys]
