"""A run's whole config, under NeMo's key names. docs/configuration.md explains each key.

A default of None stands for a value that is worked out from the backbone, the data or the machine.
"""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from megatron_ptune.config.data_section import DataConfig, TokenizerConfig
from megatron_ptune.config.experiment import ExperimentConfig
from megatron_ptune.config.inference import InferenceConfig, Metric
from megatron_ptune.config.optimizer import OptimizerConfig
from megatron_ptune.config.prompt_methods import PromptTuningConfig, PTuningConfig, StartMethod
from megatron_ptune.config.section import (
    Integer,
    Name,
    Names,
    Positive,
    Section,
    SettingError,
    Size,
    SplitRank,
)
from megatron_ptune.config.task import FIRST_MARKER, Depth, TaskConfig
from megatron_ptune.config.trainer_section import TrainerConfig

_DEEP = "deep-prompt-tuning"

Style = Literal["prompt-tuning", "p-tuning", "deep-prompt-tuning", "no-prompts"]
MatmulChoice = Literal["auto", "torch", "onednn", "onednn-packed"]


class ModelConfig(Section):
    language_model_path: str = ""  # only restore_path can stand in for it
    language_model_revision: Name | None = None
    allow_other_backbone: bool = False
    tokenizer: TokenizerConfig = TokenizerConfig()
    speech_encoder: Name = "openai/whisper-tiny"
    seed: Integer = 1234

    virtual_prompt_style: Style = "prompt-tuning"
    task_templates: list[TaskConfig] = []
    restore_path: Name | None = None
    nemo_path: Name | None = None
    existing_tasks: Names = []
    new_tasks: Names = []
    prompt_tuning: PromptTuningConfig = PromptTuningConfig()
    p_tuning: PTuningConfig = PTuningConfig()

    tensor_model_parallel_size: Size = 1
    pipeline_model_parallel_size: Size = 1
    pipeline_model_parallel_split_rank: SplitRank = None
    data_parallel_size: Size | Literal["auto"] = 1
    sequence_parallel: bool = False

    global_batch_size: Size = 16
    micro_batch_size: Size | None = None
    rampup_batch_size: tuple[Size, Size, Size] | None = None
    validation_global_batch_size: Size | None = None
    validation_micro_batch_size: Size | None = None
    validation_drop_last: bool = False
    validation_metric: Metric | None = None
    decoder_seq_length: Size | None = None

    share_prefix: bool = True
    matmul: MatmulChoice = "auto"
    use_flash_attention: bool | None = None
    cuda_graphs: bool | None = None
    transformer_engine: bool = False
    fp8: bool = False
    activations_checkpoint_granularity: Literal["full", "selective"] | None = None
    activations_checkpoint_method: Literal["uniform", "block"] = "uniform"
    activations_checkpoint_num_layers: Size = 1
    native_amp_init_scale: Positive = 2.0**16
    native_amp_growth_interval: Size = 1000
    hysteresis: Size = 1

    data: DataConfig = DataConfig()
    optim: OptimizerConfig = OptimizerConfig()
    inference: InferenceConfig = InferenceConfig()

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_alone(cls, tokenizer: Any) -> Any:
        return {"type": tokenizer} if isinstance(tokenizer, str) else tokenizer

    @model_validator(mode="before")
    @classmethod
    def _deep_prompts_need_no_marker(cls, model: Any) -> Any:
        def marked(task: Any) -> Any:
            template = task.get("prompt_template") if isinstance(task, dict) else None
            if not isinstance(template, str) or "<|VIRTUAL_PROMPT_" in template:
                return task
            return task | {"prompt_template": FIRST_MARKER + template.lstrip(" ")}

        if not isinstance(model, dict) or not isinstance(
            tasks := model.get("task_templates"), list
        ):
            return model
        style = model.get("virtual_prompt_style")
        if style == "no-prompts":  # the baseline of a deep config
            tasks = [
                marked(x) if isinstance(x, dict) and x.get("total_virtual_tokens") else x
                for x in tasks
            ]
        return model | {"task_templates": list(map(marked, tasks)) if style == _DEEP else tasks}

    @model_validator(mode="after")
    def _has_a_backbone(self) -> Self:
        if not (self.language_model_path or self.restore_path):
            raise SettingError("language_model_path", "is required: a hub name or a folder")
        return self

    @property
    def new_templates(self) -> list[TaskConfig]:
        """In the order of `new_tasks`."""
        templates = {task.taskname: task for task in self.task_templates}
        return [templates[name] for name in self.new_tasks if name in templates]

    @property
    def is_deep(self) -> bool:
        return self.virtual_prompt_style == _DEEP

    @property
    def prompt_depths(self) -> dict[str, Depth]:
        """For the tasks that get a prompt in this run."""
        tasks = [] if self.virtual_prompt_style == "no-prompts" else self.new_tasks
        return dict.fromkeys(tasks, "layers" if self.is_deep else "input")

    @property
    def starts_from_words(self) -> bool:
        """Whether `prompt_tuning` says how the prompts start."""
        return self.virtual_prompt_style in ("prompt-tuning", _DEEP)

    def start_of(self, task: str) -> tuple[StartMethod, str | None]:
        if not self.starts_from_words:
            return "random", None
        starts, number = self.prompt_tuning, self.new_tasks.index(task)
        return starts.new_prompt_init_methods[number], starts.new_prompt_init_text[number]

    @property
    def has_prompt_encoder(self) -> bool:
        """Whether a network stands between the trained vectors and the prompts."""
        return self.virtual_prompt_style == "p-tuning" and self.p_tuning.encoder_type != "embedding"

    @property
    def method(self) -> str:
        style = self.virtual_prompt_style
        return f"{style} ({self.p_tuning.encoder_type})" if style == "p-tuning" else style


class Config(Section):
    name: Name = "ptune"
    trainer: TrainerConfig = TrainerConfig()
    exp_manager: ExperimentConfig = ExperimentConfig()
    model: ModelConfig

    @property
    def run_folder(self) -> str:
        manager = self.exp_manager
        return manager.explicit_log_dir or f"{manager.exp_dir}/{manager.name or self.name}"
