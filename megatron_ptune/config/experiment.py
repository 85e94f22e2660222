"""`exp_manager`: a run's folder, checkpoints, early stopping and dashboards."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from megatron_ptune.config.section import Count, Integer, Name, Names, NonNegative, Section, Size
from megatron_ptune.config.specs.marks import Free


class MonitorConfig(Section):
    """The validation metric that is watched, and whether less or more of it is better."""

    monitor: Literal[
        "val_loss",
        "val_accuracy",
        "val_macro_f1",
        "val_token_f1",
        "val_bleu",
        "val_rouge",
        "val_valid_json",
        "val_field_accuracy",
        "val_label_f1",
        "val_entity_f1",
        "val_mrr",
        "val_pair_accuracy",
        "val_reward_accuracy",
        "val_margin",
        "val_reward",
        "val_custom",
    ] = "val_loss"
    mode: Literal["min", "max"] = "min"

    @model_validator(mode="before")
    @classmethod
    def _natural_mode(cls, settings: Any) -> Any:
        if not isinstance(settings, dict) or settings.get("mode"):
            return settings
        is_loss = settings.get("monitor") in (None, "val_loss")
        return settings | {"mode": "min" if is_loss else "max"}


class CheckpointConfig(MonitorConfig):
    """How often checkpoints are saved, and which are kept."""

    save_top_k: Free[Annotated[Integer, Field(ge=-1)]] = 2
    save_best_model: Free[bool] = True
    every_n_train_steps: Free[Count] = 100


class EarlyStoppingConfig(MonitorConfig):
    """When a run that no longer improves is ended."""

    min_delta: NonNegative = 0.001
    patience: Size = 10


class WandbConfig(Section):
    """Where a run appears in Weights & Biases."""

    project: Name | None = None
    name: Name | None = None
    entity: Name | None = None
    group: Name | None = None
    tags: Names = ()
    offline: bool = False


class MlflowConfig(Section):
    """Where a run appears in MLflow."""

    tracking_uri: Name | None = None
    experiment_name: Name | None = None
    run_name: Name | None = None


class ExperimentConfig(Section):
    """A run's folder, checkpoints, early stopping, report and dashboards."""

    explicit_log_dir: Name | None = None
    exp_dir: Name = "runs"
    name: Name | None = None
    resume_if_exists: bool = True
    checkpoint_callback_params: CheckpointConfig = CheckpointConfig()
    create_early_stopping_callback: bool = False
    early_stopping_callback_params: EarlyStoppingConfig = EarlyStoppingConfig()
    report_rows: Count = 256
    archive_teacher_prompt: bool = False
    create_tensorboard_logger: bool = False
    create_wandb_logger: bool = False
    wandb_logger_kwargs: WandbConfig = WandbConfig()
    create_mlflow_logger: bool = False
    mlflow_logger_kwargs: MlflowConfig = MlflowConfig()

    @model_validator(mode="before")
    @classmethod
    def _stops_early_if_told_how(cls, settings: Any) -> Any:
        switch = "create_early_stopping_callback"
        if not isinstance(settings, dict) or settings.get(switch) is not None:
            return settings
        rule = settings.get("early_stopping_callback_params")
        if not isinstance(rule, dict):
            return settings
        given = {key for key, value in rule.items() if value is not None}
        return settings | {switch: bool(given - {"mode"})}

    @property
    def early_stopping(self) -> EarlyStoppingConfig | None:
        return self.early_stopping_callback_params if self.create_early_stopping_callback else None
