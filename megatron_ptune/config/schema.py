"""Every setting of a run, under NeMo's key names. docs/configuration.md explains each.

A default of None stands for a value that is worked out from the backbone, the data or the machine.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from megatron_ptune.config.section import (
    Count,
    Integer,
    Name,
    Names,
    NonNegative,
    Positive,
    Section,
    SettingError,
    Share,
    Size,
)
from megatron_ptune.config.task import TaskConfig


def _unset_if_minus_one(value: Any) -> Any:
    return None if value == -1 else value


def _plain_precision(value: Any) -> str:
    return str(value).removesuffix("-mixed").replace("32-true", "32")


def _positive(value: int | float) -> int | float:
    if value <= 0 or (isinstance(value, float) and value > 1):
        raise ValueError("should be a whole number of steps, or a share of an epoch up to 1.0")
    return value


Limit = Annotated[Size | None, BeforeValidator(_unset_if_minus_one)]
Precision = Annotated[Literal["32", "bf16", "16"], BeforeValidator(_plain_precision)]
Accelerator = Literal["auto", "cpu", "gpu"]
MatmulChoice = Literal["auto", "torch", "onednn"]


class TrainerConfig(Section):
    devices: Size | None = None
    accelerator: Accelerator = "auto"
    precision: Precision | None = None
    max_steps: Limit = None
    max_epochs: Limit = None
    val_check_interval: Annotated[int | float, AfterValidator(_positive)] = 1.0
    log_every_n_steps: Size = 10
    gradient_clip_val: NonNegative = 1.0


class ExperimentConfig(Section):
    explicit_log_dir: Name | None = None
    exp_dir: Name = "runs"
    name: Name | None = None


class TokenizerConfig(Section):
    type: Name | None = None
    model: Name | None = None
    vocab_file: Name | None = None
    merge_file: Name | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = self.changed("type", "model", "vocab_file", "merge_file")
        if given not in ([], ["type"], ["model"], ["vocab_file", "merge_file"]):
            raise ValueError(
                f"has {' and '.join(given)}. Give one of: type (a hub name or folder), model "
                "(a tokenizer.json or SentencePiece file), or vocab_file with merge_file"
            )
        return self


class PromptTuningConfig(Section):
    new_prompt_init_methods: list[Literal["text", "vocab", "random"]] = []
    new_prompt_init_text: list[str | None] = []

    @field_validator("new_prompt_init_methods", "new_prompt_init_text", mode="before")
    @classmethod
    def _one_or_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class PTuningConfig(Section):
    encoder_type: Literal["tpmlp", "mlp", "lstm", "embedding"] = "tpmlp"
    encoder_hidden: Size | None = None
    num_layers: Size = 2
    dropout: Share = 0.0
    init_std: Positive = 0.023

    @model_validator(mode="after")
    def _enough_layers(self) -> Self:
        if self.encoder_type == "mlp" and self.num_layers < 2:
            raise SettingError("num_layers", "should be 2 or more for an mlp")
        if self.encoder_type == "lstm" and self.num_layers < 2 and self.dropout:
            raise SettingError("dropout", "acts between LSTM layers. Set num_layers to 2 or more")
        return self


class DataConfig(Section):
    train_ds: Names = []
    validation_ds: Names = []
    shuffle: bool = True
    max_seq_length: Size | None = None
    add_bos: bool | None = None
    add_eos: bool = True
    add_sentinel_to_input: bool = False
    add_eos_to_decoder_output: bool = True
    decoder_starts_with_pad: bool | None = None


class ScheduleConfig(Section):
    name: Literal["CosineAnnealing", "WarmupAnnealing", "WarmupPolicy"] = "CosineAnnealing"
    warmup_steps: Count | None = None
    constant_steps: Count = 0
    min_lr: NonNegative = 0.0

    @field_validator("name", mode="before")
    @classmethod
    def _short_names(cls, name: Any) -> Any:
        short = {
            "cosine": "CosineAnnealing",
            "linear": "WarmupAnnealing",
            "constant": "WarmupPolicy",
        }
        return short.get(str(name), name)


class OptimizerConfig(Section):
    name: Literal["adamw", "fused_adam", "adafactor"] = "adamw"
    lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    betas: tuple[Share, Share] = (0.9, 0.98)
    sched: ScheduleConfig = ScheduleConfig()


class ModelConfig(Section):
    language_model_path: Name
    tokenizer: TokenizerConfig = TokenizerConfig()
    seed: Integer = 1234

    virtual_prompt_style: Literal["prompt-tuning", "p-tuning", "no-prompts"] = "prompt-tuning"
    task_templates: list[TaskConfig] = []
    new_tasks: Names = []
    prompt_tuning: PromptTuningConfig = PromptTuningConfig()
    p_tuning: PTuningConfig = PTuningConfig()

    tensor_model_parallel_size: Size = 1
    pipeline_model_parallel_size: Size = 1
    pipeline_model_parallel_split_rank: Limit = None
    data_parallel_size: Size | Literal["auto"] = 1

    global_batch_size: Size = 16
    micro_batch_size: Size | None = None
    rampup_batch_size: tuple[Size, Size, Size] | None = None
    validation_global_batch_size: Size | None = None
    validation_micro_batch_size: Size | None = None
    validation_drop_last: bool = False

    share_prefix: bool = True
    matmul: MatmulChoice = "auto"
    activations_checkpoint_granularity: Literal["full", "selective"] | None = None
    activations_checkpoint_method: Literal["uniform", "block"] = "uniform"
    activations_checkpoint_num_layers: Size = 1
    native_amp_init_scale: Positive = 2.0**16
    native_amp_growth_interval: Size = 1000
    hysteresis: Size = 1

    data: DataConfig = DataConfig()
    optim: OptimizerConfig = OptimizerConfig()

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_alone(cls, tokenizer: Any) -> Any:
        return {"type": tokenizer} if isinstance(tokenizer, str) else tokenizer


class Config(Section):
    name: Name = "ptune"
    trainer: TrainerConfig = TrainerConfig()
    exp_manager: ExperimentConfig = ExperimentConfig()
    model: ModelConfig

    @property
    def run_folder(self) -> str:
        manager = self.exp_manager
        return manager.explicit_log_dir or f"{manager.exp_dir}/{manager.name or self.name}"
