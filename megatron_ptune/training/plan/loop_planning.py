"""The specs of a run's loop: its order of rows, its steps, kernels and stages, and its outputs."""

from dataclasses import replace
from pathlib import Path

from megatron_ptune.config.optimizer import OptimizerName, ScheduleConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.execution import Placement, RecomputeSpec
from megatron_ptune.config.specs.hyperparameters import (
    BatchSizes,
    LossScaleSpec,
    ScheduleSpec,
)
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.sampler import Sampler
from megatron_ptune.data.shared_starts import family_labels
from megatron_ptune.model.placement.partition import Workload, partition_layers
from megatron_ptune.tasks.resolve.splits import Splits
from megatron_ptune.training.plan.open_settings import OpenSettings
from megatron_ptune.training.plan.run_checks import check_dashboards
from megatron_ptune.training.plan.run_plan import LoopSpec, OutputSpec, PromptPlan

_EPOCHS = 3
_GROUP_SIZE = 8
_WARMUP_SHARE = 0.05
_MAX_WARMUP_STEPS = 50


def batch_sizes(
    model: ModelConfig, layout: Layout, mean_length: float
) -> tuple[BatchSizes, BatchSizes]:
    """Returns the batch sizes of training, and those of validation."""
    validation_rows = model.validation_global_batch_size or model.global_batch_size
    validation_micro_rows = model.validation_micro_batch_size or model.micro_batch_size
    return (
        BatchSizes.of(layout, model.global_batch_size, mean_length, model.micro_batch_size),
        BatchSizes.of(layout, validation_rows, mean_length, validation_micro_rows),
    )


def plan_sampler(
    config: Config, open_settings: OpenSettings, architecture: Architecture, splits: Splits
) -> Sampler:
    """Returns the order in which the run takes its training rows."""
    model, trainer = config.model, config.trainer
    has_no_limit = trainer.max_steps is None and trainer.max_epochs is None
    group_size, families = 1, None
    if model.data.shuffle and architecture.kind == "decoder":
        group_size = open_settings.group_size(min(_GROUP_SIZE, -(-model.global_batch_size // 2)))
    if group_size > 1:
        families = family_labels(splits.training, model.new_tasks, group_size)
    return Sampler(
        rows=len(splits.training),
        seed=model.seed,
        batch_size=model.global_batch_size,
        ramp=model.rampup_batch_size,
        shuffle=model.data.shuffle,
        max_epochs=_EPOCHS if has_no_limit else trainer.max_epochs,
        blend=splits.blend,
        group_size=group_size,
        families=families,
    )


def plan_schedule(
    section: ScheduleConfig, total_steps: int, warmup_steps: int | None
) -> ScheduleSpec:
    """Returns the rate's schedule. Without `warmup_steps`, a share of it is warm-up."""
    if warmup_steps is None:
        length = section.max_steps or total_steps
        warmup_steps = min(_MAX_WARMUP_STEPS, int(_WARMUP_SHARE * length))
    return ScheduleSpec(
        name=section.name,
        total_steps=total_steps,
        max_steps=section.max_steps,
        warmup_steps=warmup_steps,
        constant_steps=section.constant_steps,
        min_lr=section.min_lr,
    )


def loop_spec(
    config: Config,
    open_settings: OpenSettings,
    batch: BatchSizes,
    sampler: Sampler,
    optimizer: OptimizerName,
) -> LoopSpec:
    """Returns the run's length and schedule, and how often it validates and saves."""
    trainer, manager = config.trainer, config.exp_manager
    total_steps = sampler.count_steps(trainer.max_steps) if config.model.trains else 0
    warmup_steps = open_settings.take("model.optim.sched.warmup_steps")
    return LoopSpec(
        batch=batch,
        optimizer=optimizer,
        schedule=plan_schedule(config.model.optim.sched, total_steps, warmup_steps),
        validation_interval=trainer.val_check_interval,
        checkpoint_interval=manager.checkpoint_callback_params.every_n_train_steps,
        max_skipped_steps=trainer.max_skipped_steps,
        early_stopping=manager.early_stopping,
    )


def loss_scale_spec(model: ModelConfig) -> LossScaleSpec:
    """Returns how the loss is scaled, if the run is in float16."""
    return LossScaleSpec(
        initial=model.native_amp_init_scale,
        growth_interval=model.native_amp_growth_interval,
        hysteresis=model.hysteresis,
    )


def recompute_spec(model: ModelConfig) -> RecomputeSpec:
    """Returns which activations are recomputed in the backward pass."""
    return RecomputeSpec(
        model.activations_checkpoint_granularity,
        model.activations_checkpoint_method,
        model.activations_checkpoint_num_layers,
    )


def output_spec(config: Config) -> OutputSpec:
    """Returns what the run writes, and where."""
    manager, nemo_path = config.exp_manager, config.model.nemo_path
    check_dashboards(manager)
    return OutputSpec(
        name=config.name,
        folder=Path(config.run_folder),
        checkpoints=manager.checkpoint_callback_params,
        steps_per_line=config.trainer.log_every_n_steps,
        report_rows=manager.report_rows,
        tensorboard=manager.create_tensorboard_logger,
        wandb=manager.wandb_logger_kwargs if manager.create_wandb_logger else None,
        mlflow=manager.mlflow_logger_kwargs if manager.create_mlflow_logger else None,
        nemo_path=Path(nemo_path).expanduser() if nemo_path and config.model.trains else None,
        archives_private_texts=manager.archive_teacher_prompt,
    )


def balanced_placement(
    placement: Placement,
    model: ModelConfig,
    architecture: Architecture,
    prompts: PromptPlan,
    training: Examples,
) -> Placement:
    """Returns the placement with stages that even out the work on these rows."""
    if not training:
        return placement
    source, targets = training.total("encoder_tokens"), training.total("targets")
    if architecture.generates:
        text = training.total("decoder_tokens") - len(training)
        tuned = [task for task in prompts.tasks.values() if task.depth is not None]
        virtual = sum(x.template.virtual_tokens * len(training.of(x.name)) for x in tuned)
        if model.is_deep or not source:  # they are not computed, or mostly once for all rows
            source, text = max(0, source - virtual), text - virtual
        workload = Workload(source, max(text, targets), targets)
    else:  # its one stack takes a decoder's place, and every token is read at the end
        workload = Workload(0, source, source)
    split_rank = model.pipeline_model_parallel_split_rank
    stages = partition_layers(architecture, placement.layout.pipeline, split_rank, workload)
    return replace(placement, stages=tuple(stages))
