"""The rules for settings that the user left open. Each writes its choice into the config."""

import math
from collections.abc import Mapping
from functools import partial

from megatron_ptune.config.schema import Config, ModelConfig, ScheduleConfig, TrainerConfig
from megatron_ptune.console import notice
from megatron_ptune.errors import UserError
from megatron_ptune.formats.architecture import Architecture
from megatron_ptune.parallel.layout import Layout, micro_batch_size

_EPOCHS = 3
_WARMUP_SHARE = 0.05
_MAX_WARMUP_STEPS = 50
_TABLE_RATE = 0.5
_DEEP_RATE = 0.1
_HEAD_RATE = 0.01
_PROJECTOR_RATE = 0.03
_ENCODER_RATE = 4e-3
# So low that nearly every gradient is scaled to it: one odd batch then cannot slow Adam for long.
_CLIP = 0.01


def settle_batches(model: ModelConfig, layout: Layout, mean_length: float) -> None:
    micro_rows = partial(micro_batch_size, layout, mean_length=mean_length)
    validation_rows = model.validation_global_batch_size or model.global_batch_size
    model.validation_global_batch_size = validation_rows
    model.validation_micro_batch_size = (
        model.validation_micro_batch_size or model.micro_batch_size or micro_rows(validation_rows)
    )
    model.micro_batch_size = model.micro_batch_size or micro_rows(model.global_batch_size)


def settle_length(trainer: TrainerConfig) -> None:
    if trainer.max_steps is None and trainer.max_epochs is None:
        trainer.max_epochs = _EPOCHS


def settle_warmup(schedule: ScheduleConfig, total_steps: int) -> None:
    if schedule.warmup_steps is None:
        schedule.warmup_steps = min(_MAX_WARMUP_STEPS, int(_WARMUP_SHARE * total_steps))


def settle_encoder(model: ModelConfig, architecture: Architecture, layout: Layout) -> None:
    if not model.has_prompt_encoder:
        return
    encoder = model.p_tuning
    encoder.encoder_hidden = encoder.encoder_hidden or architecture.hidden_size // 2
    if encoder.encoder_type == "tpmlp" and encoder.encoder_hidden % layout.tensor:
        raise UserError(
            f"model.p_tuning.encoder_hidden is {encoder.encoder_hidden}, which does not divide by "
            f"TP={layout.tensor}. Set it to "
            f"{math.ceil(encoder.encoder_hidden / layout.tensor) * layout.tensor}."
        )


def settle_scales(config: Config, typical_entry: float, frame_widths: Mapping[str, int]) -> None:
    """A step moves each entry by about the rate, so what a table holds sets its rate.

    An encoder's output and a deep prompt are trained in units of their usual size instead.
    """
    trainer, model, optim = config.trainer, config.model, config.model.optim
    if model.has_prompt_encoder:
        model.p_tuning.output_scale = model.p_tuning.output_scale or _rounded(typical_entry)
        rate, unit = _ENCODER_RATE, 1.0
    else:
        rate, unit = (_DEEP_RATE, 1.0) if model.is_deep else (_TABLE_RATE, typical_entry)
    optim.lr = optim.lr or _rounded(rate * unit)
    if frame_widths:
        frame_rate = _PROJECTOR_RATE * typical_entry / max(frame_widths.values()) ** 0.5
        optim.module_lr = optim.module_lr or _rounded(frame_rate)
    elif any(task.has_head for task in model.new_templates):
        optim.module_lr = optim.module_lr or _HEAD_RATE
    elif optim.module_lr is not None:
        notice("model.optim.module_lr has no effect without a head or speech.")
    if trainer.gradient_clip_val is None:
        # A module's gradient is far larger, and a low limit would sink the prompt's into rounding.
        trainer.gradient_clip_val = 1.0 if optim.module_lr else _rounded(_CLIP / unit)
    if optim.sched.min_lr > optim.lr:
        raise UserError(
            f"model.optim.sched.min_lr is {optim.sched.min_lr}, above model.optim.lr {optim.lr}. "
            "Lower it."
        )


def _rounded(value: float) -> float:
    """To two digits, which hides the rounding of the layout and reads well in a config."""
    return float(f"{value:.2g}")
