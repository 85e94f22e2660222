"""The rules for settings that the user left open. Each writes its choice into the config."""

import logging
import math
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from megatron_ptune.config.optimizer import ScheduleConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.trainer_section import TrainerConfig
from megatron_ptune.parallel.layout import micro_batch_size
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.layout import Layout
from megatron_ptune.specs.prompt import EMBEDDINGS, Prompt
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)

_EPOCHS = 3
_WARMUP_SHARE = 0.05
_MAX_WARMUP_STEPS = 50
_TABLE_RATES = {"adam": 0.5, "muon": 0.8}
_DEEP_RATES = {"adam": 0.1, "muon": 0.04}
# Through few layers, vectors far larger than words' work best. Through many, they fail.
_FEW_LAYERS = 12
_MUON_RATE_IN_FEW_LAYERS = 10.0
# A start as small as words would be lost within a few such steps, which also magnify rounding.
_LARGE_START_SCALE = 40.0
# For a stored prompt that was never enlarged: higher rates wipe out what it has learned.
_MUON_RATE_ON_SMALL_STORED = 0.2
_TABLE_MOMENTUM = 0.9
_DEEP_MOMENTUM = 0.8
_HEAD_RATE = 0.01
_PROJECTOR_RATE = 0.03
_ENCODER_RATE = 4e-3
# So low that nearly every gradient is scaled to it: one odd batch then cannot slow Adam for long.
_CLIP = 0.01
_MUON_CLIP = 1e-4  # a prompt may grow a hundredfold, and its gradient shrinks as much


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


def settle_optimizer(model: ModelConfig, architecture: Architecture, *, has_speech: bool) -> None:
    """Muon where it scores better, unless the config has values that were chosen for Adam."""
    optim, tasks = model.optim, model.new_templates
    has_network = model.has_prompt_encoder or has_speech or any(task.has_head for task in tasks)
    if optim.name is None:
        generates = all(task.objective == "generation" for task in tasks)
        is_for_adam = optim.changed("lr", "betas", "weight_decay")
        gains = generates and (model.is_deep or _takes_large_vectors(model, architecture))
        optim.name = "muon" if gains and not (has_network or is_for_adam) else "adamw"
    if optim.name == "muon" and has_network:
        raise UserError(
            "model.optim.name: muon trains prompts alone, and no encoder, head or projector. "
            "Use adamw."
        )
    if optim.name == "muon" and optim.momentum is None:
        optim.momentum = _DEEP_MOMENTUM if model.is_deep else _TABLE_MOMENTUM


def settle_scales(
    config: Config,
    architecture: Architecture,
    embedding_rms: float,
    frame_widths: Mapping[str, int],
    stored_starts: Collection[Prompt],
) -> None:
    """A step moves each entry by about the rate, so what a table holds sets its rate.

    An encoder's output and a deep prompt are trained in units of their usual size instead.
    """
    trainer, model, optim = config.trainer, config.model, config.model.optim
    if model.has_prompt_encoder:
        model.p_tuning.output_scale = model.p_tuning.output_scale or _rounded(embedding_rms)
        rate, unit = _ENCODER_RATE, 1.0
    elif optim.name == "muon" and any(_is_small(x, embedding_rms) for x in stored_starts):
        rate, unit = _MUON_RATE_ON_SMALL_STORED, embedding_rms
    else:
        rate, unit = _prompt_rate(model, architecture), 1.0 if model.is_deep else embedding_rms
    optim.lr = optim.lr or _rounded(rate * unit)
    outruns_words = optim.name == "muon" and optim.lr > embedding_rms
    if model.virtual_prompt_style == "prompt-tuning" and outruns_words:
        model.prompt_tuning.start_scale = model.prompt_tuning.start_scale or _LARGE_START_SCALE
    if frame_widths:
        frame_rate = _PROJECTOR_RATE * embedding_rms / max(frame_widths.values()) ** 0.5
        optim.module_lr = optim.module_lr or _rounded(frame_rate)
    elif any(task.has_head for task in model.new_templates):
        optim.module_lr = optim.module_lr or _HEAD_RATE
    elif optim.module_lr is not None:
        logger.warning("model.optim.module_lr has no effect without a head or speech.")
    if trainer.gradient_clip_val is None:
        # A module's gradient is far larger, and a low limit would sink the prompt's into rounding.
        clip = _MUON_CLIP if optim.name == "muon" else _CLIP
        trainer.gradient_clip_val = 1.0 if optim.module_lr else _rounded(clip / unit)
    if optim.sched.min_lr > optim.lr:
        raise UserError(
            f"model.optim.sched.min_lr is {optim.sched.min_lr}, above model.optim.lr {optim.lr}. "
            "Lower it."
        )


def _is_small(prompt: Prompt, embedding_rms: float) -> bool:
    """Whether it has vectors, of less than half the size of an enlarged start."""
    vectors, limit = prompt.get(EMBEDDINGS, np.empty(0)), _LARGE_START_SCALE / 2 * embedding_rms
    return bool(vectors.size and np.square(vectors).mean() < limit**2)


def _prompt_rate(model: ModelConfig, architecture: Architecture) -> float:
    kind = "muon" if model.optim.name == "muon" else "adam"
    if kind == "muon" and _takes_large_vectors(model, architecture):
        return _MUON_RATE_IN_FEW_LAYERS
    return (_DEEP_RATES if model.is_deep else _TABLE_RATES)[kind]


def _takes_large_vectors(model: ModelConfig, architecture: Architecture) -> bool:
    """A decoder after an encoder only reads the prompt, so its layers count half."""
    encoder = architecture.encoder_layers
    depth = (encoder + architecture.num_layers) / 2 if encoder else architecture.num_layers
    return model.virtual_prompt_style == "prompt-tuning" and depth <= _FEW_LAYERS


def _rounded(value: float) -> float:
    """To two digits, which hides the rounding of the layout and reads well in a config."""
    return float(f"{value:.2g}")
