"""`exp_manager`: a run's folder, checkpoints, early stopping and dashboards."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatron_ptune.config.section import (
    Count,
    Integer,
    Name,
    Names,
    NonNegative,
    Section,
    Size,
)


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
