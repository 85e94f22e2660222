"""Every setting of a run, under NeMo's key names. docs/configuration.md explains each.

A default of None stands for a value that is worked out from the backbone, the data or the machine.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from megatron_ptune.config.inference import InferenceConfig, Metric
from megatron_ptune.config.section import (
    Count,
    Integer,
    Limit,
    Name,
    Names,
    NonNegative,
    Positive,
    Section,
    SettingError,
    Share,
    Size,
    SplitRank,
)
from megatron_ptune.config.task import FIRST_MARKER, Depth, TaskConfig


def _plain_precision(value: Any) -> str:
    return str(value).removesuffix("-mixed").replace("32-true", "32")


def _decimal_stays_decimal(value: Any) -> Any:
    return float(value) if isinstance(value, str) and "." in value else value


def _positive(value: int | float) -> int | float:
    if value <= 0 or (isinstance(value, float) and value > 1):
        raise ValueError("should be a whole number of steps, or a share of an epoch up to 1.0")
    return value


def _seconds(duration: Any) -> Any:
    """Seconds from `DD:HH:MM:SS` or its end, such as `HH:MM:SS`, or from named units."""
    units = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
    try:
        if isinstance(duration, str):
            parts = duration.split(":")[::-1]
            duration = dict(zip(list(units)[: len(parts)], parts, strict=True))
        if isinstance(duration, dict):
            return sum(units[unit] * float(amount) for unit, amount in duration.items())
    except (KeyError, TypeError, ValueError):
        raise ValueError("should be seconds, DD:HH:MM:SS, HH:MM:SS or as in {hours: 2}") from None
    return duration


_DEEP = "deep-prompt-tuning"

FRAMING_KEYS = (
    "add_bos",
    "bos_after_prompt",
    "add_eos",
    "add_sentinel_to_input",
    "add_eos_to_decoder_output",
    "decoder_starts_with_pad",
)
"""The keys of `model.data` that choose the special tokens around a prompt."""

Interval = Annotated[
    int | float, BeforeValidator(_decimal_stays_decimal), AfterValidator(_positive)
]
Duration = Annotated[Positive, BeforeValidator(_seconds)]
Precision = Annotated[Literal["32", "bf16", "16"], BeforeValidator(_plain_precision)]
StartMethod = Literal["auto", "text", "vocab", "random", "task"]
Style = Literal["prompt-tuning", "p-tuning", "deep-prompt-tuning", "no-prompts"]
Accelerator = Literal["auto", "cpu", "gpu"]
MatmulChoice = Literal["auto", "torch", "onednn", "onednn-packed"]


class TrainerConfig(Section):
    devices: Size | None = None
    num_nodes: Size | None = None
    accelerator: Accelerator = "auto"
    precision: Precision | None = None
    max_steps: Limit = None
    max_epochs: Limit = None
    val_check_interval: Interval = 1.0
    log_every_n_steps: Size = 10
    gradient_clip_val: NonNegative | None = None
    max_time: Duration | None = None
    max_skipped_steps: Size = 10
    timeout: Duration = 1800.0


class MonitorConfig(Section):
    monitor: Literal[
        "val_loss",
        "val_accuracy",
        "val_macro_f1",
        "val_token_f1",
        "val_bleu",
        "val_rouge",
        "val_entity_f1",
        "val_mrr",
    ] = "val_loss"
    mode: Literal["min", "max"] | None = None

    @field_validator("monitor", mode="before")
    @classmethod
    def _nemos_names(cls, name: Any) -> Any:
        return {"val_bleu_score": "val_bleu", "val_rouge_1_score": "val_rouge"}.get(str(name), name)

    @model_validator(mode="after")
    def _natural_mode(self) -> Self:
        self.mode = self.mode or ("min" if self.monitor == "val_loss" else "max")
        return self


class CheckpointConfig(MonitorConfig):
    save_top_k: Annotated[Integer, Field(ge=-1)] = 2
    save_best_model: bool = True
    every_n_train_steps: Count = 100


class EarlyStoppingConfig(MonitorConfig):
    min_delta: NonNegative = 0.001
    patience: Size = 10


class WandbConfig(Section):
    project: Name | None = None
    name: Name | None = None
    entity: Name | None = None
    group: Name | None = None
    tags: Names = []
    offline: bool = False


class ExperimentConfig(Section):
    explicit_log_dir: Name | None = None
    exp_dir: Name = "runs"
    name: Name | None = None
    resume_if_exists: bool = True
    checkpoint_callback_params: CheckpointConfig = CheckpointConfig()
    create_early_stopping_callback: bool | None = None
    early_stopping_callback_params: EarlyStoppingConfig = EarlyStoppingConfig()
    report_rows: Count = 256
    create_tensorboard_logger: bool = False
    create_wandb_logger: bool = False
    wandb_logger_kwargs: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _stops_early_if_told_how(self) -> Self:
        if self.create_early_stopping_callback is None:
            given = self.early_stopping_callback_params.model_fields_set - {"mode"}
            self.create_early_stopping_callback = bool(given)
        return self

    @property
    def early_stopping(self) -> EarlyStoppingConfig | None:
        return self.early_stopping_callback_params if self.create_early_stopping_callback else None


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
    new_prompt_init_methods: list[StartMethod] = []
    new_prompt_init_text: list[str | None] = []
    start_scale: Positive | None = None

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
    output_scale: Positive | None = None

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
    test_ds: Names = []
    dataset_root: Name | None = None
    train_manifest: Names = []
    validation_manifest: Names = []
    test_manifest: Names = []
    train_audio_path: Names = []
    validation_audio_path: Names = []
    test_audio_path: Names = []
    train_weights: list[Positive] = []
    validation_share: Share = 0.0
    skip_bad_rows: bool = False
    index_mapping_dir: Name | None = None
    memmap_workers: Size | None = None
    num_workers: Count | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    shuffle: bool = True
    max_seq_length: Size | None = None
    add_bos: bool | None = None
    bos_after_prompt: bool = False
    add_eos: bool = True
    add_sentinel_to_input: bool | None = None
    add_eos_to_decoder_output: bool = True
    decoder_starts_with_pad: bool | None = None


class ScheduleConfig(Section):
    name: Literal["CosineAnnealing", "WarmupAnnealing", "WarmupPolicy"] = "WarmupAnnealing"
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
    name: Literal["muon", "adamw", "fused_adam", "adafactor"] | None = None
    lr: Positive | None = None
    module_lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    betas: tuple[Share, Share] = (0.7, 0.9)
    momentum: Share | None = None
    sched: ScheduleConfig = ScheduleConfig()

    @model_validator(mode="after")
    def _momentum_selects_muon(self) -> Self:
        if self.name is None and self.momentum is not None:
            self.name = "muon"
        return self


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
