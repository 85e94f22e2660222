"""`model.prompt_tuning`, `p_tuning` and `lora`: how prompts start, their encoder, and adapters."""

from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from megatron_ptune.config.section import (
    PositiveFactor,
    Section,
    SettingError,
    Share,
    Size,
    at_most,
)

EncoderType = Literal["tpmlp", "mlp", "lstm", "embedding"]
InitMethod = Literal["auto", "text", "vocab", "random", "task", "rows", "teacher"]
LoraTargets = Literal["all", "attention", "mlp"]

_MAX_ENCODER_WEIGHTS = 1_000_000_000
MAX_LORA_RANK = 1024


class PromptTuningConfig(Section):
    """How each new task's prompt is initialised."""

    new_prompt_init_methods: tuple[InitMethod, ...] = ()
    new_prompt_init_text: tuple[str | None, ...] = ()
    start_scale: PositiveFactor | None = None

    @field_validator("new_prompt_init_methods", "new_prompt_init_text", mode="before")
    @classmethod
    def _one_or_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class LoraConfig(Section):
    """The low-rank adapter that each new task gets."""

    rank: Annotated[Size, at_most(MAX_LORA_RANK)] = 16
    targets: LoraTargets = "all"


class PTuningConfig(Section):
    """The shape of p-tuning's prompt encoder."""

    encoder_type: EncoderType = "tpmlp"
    encoder_hidden: Annotated[Size, at_most(100_000)] | None = None
    num_layers: Annotated[Size, at_most(100)] = 2
    dropout: Share = 0.0
    init_std: PositiveFactor = 0.023
    output_scale: PositiveFactor | None = None

    @model_validator(mode="after")
    def _enough_layers(self) -> Self:
        if self.encoder_type == "mlp" and self.num_layers < 2:
            raise SettingError("num_layers", "should be 2 or more for an mlp")
        if self.encoder_type == "lstm" and self.num_layers < 2 and self.dropout:
            raise SettingError("dropout", "acts between LSTM layers. Set num_layers to 2 or more")
        return self

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        layers = self.num_layers
        squares = {"mlp": layers - 2, "lstm": 24 * layers - 12}.get(self.encoder_type, 0)
        if squares * (self.encoder_hidden or 0) ** 2 > _MAX_ENCODER_WEIGHTS:
            raise SettingError(
                "encoder_hidden",
                f"gives more than {_MAX_ENCODER_WEIGHTS:,} weights. Lower it or num_layers",
            )
        return self
