"""A run's whole config, under NeMo's key names. docs/configuration.md explains each key.

A default of None stands for a value that is worked out from the backbone, the data or the machine.
"""

from typing import Literal, Self

from pydantic import model_validator

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.experiment import ExperimentConfig
from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.optimizer import OptimizerConfig
from megatron_ptune.config.prompt_methods import LoraConfig, PromptTuningConfig, PTuningConfig
from megatron_ptune.config.section import (
    BatchSize,
    Integer,
    Name,
    Names,
    Positive,
    Section,
    SettingError,
    Size,
)
from megatron_ptune.config.task import Metric, TaskConfig
from megatron_ptune.config.trainer_section import TrainerConfig

Style = Literal["prompt-tuning", "p-tuning", "deep-prompt-tuning", "no-prompts"]


class ModelConfig(BaseModelConfig):
    """The section `model` of a run: the backbone, the tasks, the method, data and optimiser."""

    seed: Integer = 1234
    split_seed: Integer = 1234

    virtual_prompt_style: Style = "prompt-tuning"
    task_templates: tuple[TaskConfig, ...] = ()
    restore_path: Name | None = None
    nemo_path: Name | None = None
    existing_tasks: Names = ()
    new_tasks: Names = ()
    prompt_tuning: PromptTuningConfig = PromptTuningConfig()
    p_tuning: PTuningConfig = PTuningConfig()
    lora: LoraConfig | None = None

    global_batch_size: BatchSize = 16
    micro_batch_size: Size | None = None
    rampup_batch_size: tuple[Size, Size, Size] | None = None
    validation_global_batch_size: Size | None = None
    validation_micro_batch_size: Size | None = None
    validation_drop_last: bool = False
    validation_metric: Metric | None = None
    metric_function: Name | None = None

    activations_checkpoint_granularity: Literal["full", "selective"] | None = None
    activations_checkpoint_method: Literal["uniform", "block"] = "uniform"
    activations_checkpoint_num_layers: Size = 1
    native_amp_init_scale: Positive = 2.0**16
    native_amp_growth_interval: Size = 1000
    hysteresis: Size = 1

    data: DataConfig = DataConfig()
    optim: OptimizerConfig = OptimizerConfig()

    @model_validator(mode="after")
    def _has_a_backbone(self) -> Self:
        if not (self.language_model_path or self.restore_path):
            raise SettingError("language_model_path", "is required: a hub name or a folder")
        return self

    @model_validator(mode="after")
    def _ramp_leads_to_the_batch_size(self) -> Self:
        if self.rampup_batch_size is None:
            return self
        start, increment, _ = self.rampup_batch_size
        climb = self.global_batch_size - start
        if climb <= 0 or climb % increment:
            raise SettingError(
                "rampup_batch_size",
                f"steps of {increment} from {start} do not lead up to global_batch_size "
                f"{self.global_batch_size}. Change the start or the increment",
            )
        return self

    @property
    def trains(self) -> bool:
        return self.has_prompt or self.lora is not None

    @property
    def has_prompt(self) -> bool:
        return self.virtual_prompt_style != "no-prompts"

    @property
    def is_deep(self) -> bool:
        return self.virtual_prompt_style == "deep-prompt-tuning"

    @property
    def reads_prompt_tuning(self) -> bool:
        """Whether the section `prompt_tuning` says how the prompts are initialised."""
        return self.virtual_prompt_style in ("prompt-tuning", "deep-prompt-tuning")

    @property
    def has_prompt_encoder(self) -> bool:
        """Whether a network stands between the trained vectors and the prompts."""
        return self.virtual_prompt_style == "p-tuning" and self.p_tuning.encoder_type != "embedding"

    @property
    def method(self) -> str:
        """What trains, as messages and archives name it."""
        style: str = self.virtual_prompt_style
        if style == "p-tuning":
            style += f" ({self.p_tuning.encoder_type})"
        if self.lora is None:
            return style
        return f"{style} + lora" if self.has_prompt else "lora"


class Config(Section):
    """A training run's whole config."""

    name: Name = "ptune"
    trainer: TrainerConfig = TrainerConfig()
    exp_manager: ExperimentConfig = ExperimentConfig()
    model: ModelConfig

    @property
    def run_folder(self) -> str:
        manager = self.exp_manager
        return manager.explicit_log_dir or f"{manager.exp_dir}/{manager.name or self.name}"
