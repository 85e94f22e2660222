"""Mistakes that would otherwise show only when a run validates or ends."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

from megatron_ptune.config.experiment import ExperimentConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import PROJECTOR
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.exporting import why_not_exportable
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.formats.usage import shared_row_format
from megatron_ptune.inference.evaluation.call_metrics import CALL_ACCURACY
from megatron_ptune.inference.evaluation.summaries import validation_metrics
from megatron_ptune.tasks.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.training.plan.run_plan import PromptPlan
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def check_dashboards(manager: ExperimentConfig) -> None:
    """Raise UserError if a dashboard is asked for whose package is not installed."""
    for package in ("tensorboard", "wandb", "mlflow"):
        if getattr(manager, f"create_{package}_logger") and find_spec(package) is None:
            raise UserError(
                f"exp_manager.create_{package}_logger needs the `{package}` extra: pip install "
                f"{package}. Or turn it off; metrics.jsonl is written either way."
            )


def check_scorable(
    tasks: Iterable[TaskSpec], examples: Examples, tokenizer: Tokenizer, architecture: Architecture
) -> None:
    """Raise UserError for validation or test rows that their objective could not score."""
    for task in tasks:
        encoder = row_encoder_for(task, tokenizer, architecture)
        OBJECTIVES[task.objective].check_scorable(encoder, examples.of(task.name))


def check_metrics(tasks: Iterable[TaskSpec], *, resumes: bool) -> None:
    """Refuse a metric that a task cannot measure.

    A run that is under way cannot change its metric, so it only gets a notice.
    """
    for task in tasks:
        objective = OBJECTIVES[task.objective]
        if not resumes:
            objective.check_metric(task)
        if reason := objective.why_unmeasured(task):
            logger.warning(reason)


def check_nemo_path(
    model: ModelConfig,
    architecture: Architecture,
    prompts: PromptPlan,
    existing: Mapping[str, StoredTask],
) -> None:
    """Raise UserError if the tuned tasks could not be exported to `model.nemo_path`."""
    if model.nemo_path is None or not model.trains:
        return
    path = Path(model.nemo_path).expanduser().resolve()
    if path.suffix != ".nemo" or path.is_dir():
        raise UserError(f"model.nemo_path is {model.nemo_path}. Name a file that ends in .nemo.")
    for key in ("language_model_path", "restore_path"):
        if path == Path(getattr(model, key) or "").expanduser().resolve():
            raise UserError(f"model.nemo_path would replace model.{key}. Name another file.")
    tasks = [(x.spec, PROJECTOR in x.arrays) for x in existing.values() if x.arrays]
    tasks += [(spec, spec.name in prompts.external_widths) for spec in prompts.tasks.values()]
    for task, has_speech in tasks:
        if reason := why_not_exportable("nemo", task, architecture, has_speech=has_speech):
            raise UserError(f"model.nemo_path cannot hold {task.name!r}: {reason}.")
    shared_row_format([task for task, _ in tasks], fix="Leave model.nemo_path out")


def check_monitors(
    manager: ExperimentConfig, tasks: Iterable[TaskSpec], validation: Examples, *, has_custom: bool
) -> None:
    """Raise UserError if checkpoints or early stopping watch a metric that is not measured."""
    if manager.early_stopping is not None and not validation:
        raise UserError("Early stopping needs validation rows. Set model.data.validation_ds.")
    measured = {"val_loss"}
    for task in tasks:
        if validation.is_of(task.name).any():
            measured |= {f"val_{x}" for x in OBJECTIVES[task.objective].own_scores(task)}
        if task.template.has_answer and validation.is_of(task.name).any():
            names = ["accuracy", *validation_metrics(task), *["custom"] * has_custom]
            if task.validation_metric is None and CALL_ACCURACY in names:  # nothing is decoded
                names.remove(CALL_ACCURACY)
            measured |= {f"val_{name}" for name in names}
    for rule in (manager.checkpoint_callback_params, manager.early_stopping):
        if rule is not None and rule.monitor not in measured:
            metric = rule.monitor.removeprefix("val_")
            setting = (
                "model.metric_function" if metric == "custom" else f"validation_metric: {metric}"
            )
            raise UserError(
                f"exp_manager monitors {rule.monitor}, which is not measured. It needs validation "
                f"rows with answers, and {setting}."
            )


def without_ragged_batch(model: ModelConfig, rows: Examples, batch_size: int) -> Examples:
    """Returns the rows without a last, short batch, if `validation_drop_last` asks for that."""
    if not (rows and model.validation_drop_last):
        return rows
    if len(rows) < batch_size:
        raise UserError(
            f"model.validation_drop_last would drop all {len(rows)} validation rows, which do not "
            f"fill a batch of {batch_size}. Turn it off, or lower "
            "model.validation_global_batch_size."
        )
    return rows[: len(rows) - len(rows) % batch_size]
