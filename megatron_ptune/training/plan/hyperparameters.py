"""The rules for the hyperparameters that the user left open: optimiser, rates, clipping, scales.

A step moves each entry by about the learning rate, so what a table holds sets its rate. An
encoder's output and a deep prompt are trained in units of their usual size instead.
"""

import math

import numpy as np

from megatron_ptune.config.optimizer import OptimizerName
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.hyperparameters import EncoderSpec
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.config.specs.scales import HyperparameterPlan, Rule, ScaleRules, Scales
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.open_settings import OpenSettings
from megatron_ptune.training.plan.run_plan import PromptPlan
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

# Through few layers, vectors far larger than embeddings work best. Through many, they fail.
_FEW_LAYERS = 12
_NARROW = 768
_SHALLOW_MOMENTUM = 0.9
_DEEP_MOMENTUM = 0.8
_SHALLOW_RATES = {"adam": 0.5, "muon": 0.8}
_DEEP_RATES = {"adam": 0.1, "muon": 0.04}
_MUON_RATE_IN_FEW_LAYERS = 10.0
# Vectors as small as embeddings would be lost within a few such steps, which magnify rounding too.
_LARGE_INIT_SCALE = 40.0
# For a stored prompt that was never enlarged: higher rates wipe out what it has learned.
_MUON_RATE_ON_SMALL_STORED = 0.2
_SMALL_SCALE = _LARGE_INIT_SCALE / 2
_HEAD_RATE = 0.01
_PROJECTOR_RATE = 0.03
_ENCODER_RATE = 4e-3
_ADAPTER_RATE = 3e-3
# So low that nearly every gradient is scaled to it: one odd batch then cannot slow Adam for long.
_CLIP = 0.01
_MUON_CLIP = 1e-4  # a prompt may grow a hundredfold, and its gradient shrinks as much


def plan_hyperparameters(
    model: ModelConfig,
    architecture: Architecture,
    prompts: PromptPlan,
    open_settings: OpenSettings,
) -> HyperparameterPlan:
    """Returns the hyperparameters, with a rule for each open one that depends on the weights."""
    optim, named = model.optim, open_settings.optimizer()
    optimizer = _optimizer(model, named, architecture, prompts)
    momentum = optim.momentum
    if momentum is None and optimizer == "muon":
        momentum = _DEEP_MOMENTUM if model.is_deep else _SHALLOW_MOMENTUM
    output_scale = open_settings.take("model.p_tuning.output_scale")
    if output_scale is None and prompts.stored_encoder is not None:
        output_scale = prompts.stored_encoder.spec.output_scale
    is_alone = model.lora is not None and not model.has_prompt
    scales = Scales(
        lr=(optim.adapter_lr if is_alone else None) or open_settings.take("model.optim.lr"),
        module_lr=open_settings.take("model.optim.module_lr"),
        adapter_lr=open_settings.take("model.optim.adapter_lr") if _has_both(model) else None,
        clip_norm=open_settings.take("trainer.gradient_clip_val"),
        start_scale=open_settings.take("model.prompt_tuning.start_scale"),
        output_scale=output_scale,
    )
    rules = None
    if model.trains:
        is_named = "model.optim.name" not in open_settings.chosen
        rules = _scale_rules(model, architecture, prompts, optimizer, is_named=is_named)
    return HyperparameterPlan(
        optimizer=optimizer,
        weight_decay=optim.weight_decay,
        betas=optim.betas,
        momentum=momentum,
        per_task=open_settings.per_task(),
        encoder=prompts.encoder,
        scales_start=model.virtual_prompt_style == "prompt-tuning",
        scales=scales,
        rules=rules,
    )


def plan_encoder(
    model: ModelConfig, architecture: Architecture, layout: Layout
) -> EncoderSpec | None:
    """Returns the shape of p-tuning's encoder, if there is one."""
    if not model.has_prompt_encoder:
        return None
    section, size = model.p_tuning, _encoder_size(model, architecture)
    if any(width % layout.tensor for width in split_encoder_widths(model, architecture)):
        raise UserError(
            f"model.p_tuning.encoder_hidden is {size}, which does not divide by "
            f"TP={layout.tensor}. Set it to {math.ceil(size / layout.tensor) * layout.tensor}."
        )
    return EncoderSpec(
        kind=section.encoder_type,
        hidden_size=size,
        layers=section.num_layers,
        dropout=section.dropout,
        init_std=section.init_std,
    )


def split_encoder_widths(model: ModelConfig, architecture: Architecture) -> list[int]:
    """Returns the widths of p-tuning's encoder that TP has to divide."""
    is_split = model.has_prompt_encoder and model.p_tuning.encoder_type == "tpmlp"
    return [_encoder_size(model, architecture)] if is_split else []


def _encoder_size(model: ModelConfig, architecture: Architecture) -> int:
    return model.p_tuning.encoder_hidden or architecture.hidden_size // 2


def _optimizer(
    model: ModelConfig, named: OptimizerName | None, architecture: Architecture, prompts: PromptPlan
) -> OptimizerName:
    """Returns the optimiser that is named, or else Muon where it scores better."""
    has_network = model.has_prompt_encoder or _has_head(prompts) or bool(prompts.external_widths)
    has_network |= model.lora is not None
    if named == "muon" and has_network:
        raise UserError(
            "model.optim.name: muon trains prompts alone, and no encoder, head, projector or "
            "adapter. Use adamw."
        )
    if named is not None:
        return named
    if has_network:
        return "adamw"
    generates = all(OBJECTIVES[task.objective].generates for task in prompts.tasks.values())
    gains = generates and (model.is_deep or _takes_large_vectors(model, architecture, prompts))
    return "muon" if gains else "adamw"


def _scale_rules(
    model: ModelConfig,
    architecture: Architecture,
    prompts: PromptPlan,
    optimizer: OptimizerName,
    *,
    is_named: bool,
) -> ScaleRules:
    is_muon, is_shallow = optimizer == "muon", model.virtual_prompt_style == "prompt-tuning"
    power = 0 if model.has_prompt_encoder or model.is_deep or not model.has_prompt else 1
    factors = (OBJECTIVES[x.objective].rate_factor(x) for x in prompts.tasks.values())
    shares = {name: OBJECTIVES[x.objective].rate_share(x) for name, x in prompts.tasks.items()}
    share = min(shares.values())
    if (slowed := [x for x in shares if shares[x] > share]) and not model.optim.changed(
        "lr", "adapter_lr"
    ):
        logger.warning(
            f"A run has one rate, so {first_few(slowed)} will learn at the lower one that feedback "
            "needs. Tune it in a run of its own, and merge the archives."
        )
    factor = share * (min(factors) if is_shallow else 1.0)
    module_lr = _module_lr(prompts)
    if module_lr is None and model.optim.module_lr is not None:
        logger.warning("model.optim.module_lr has no effect without a head or speech.")
    # A module's gradient is far larger, and a low limit would sink the prompt's into rounding.
    clip_norm = Rule(_MUON_CLIP if is_muon else _CLIP, -power)
    if module_lr or model.lora is not None:
        clip_norm = Rule(1.0)
    return ScaleRules(
        lr=Rule(_rate(model, architecture, prompts, is_muon=is_muon) * factor, power),
        lr_on_small_start=Rule(_MUON_RATE_ON_SMALL_STORED * factor, power),
        small_start_above=_smallest_start(prompts) / _SMALL_SCALE if is_muon else math.inf,
        module_lr=module_lr,
        adapter_lr=Rule(_adapter_rate(architecture) * share) if _has_both(model) else None,
        clip_norm=clip_norm,
        output_scale=Rule(1.0, 1) if model.has_prompt_encoder else None,
        large_start=_LARGE_INIT_SCALE if is_shallow and is_muon else None,
        # A rate that is given alone leaves the prompt's start as it is without one.
        start_follows_given_lr=is_named,
        min_lr=model.optim.sched.min_lr,
    )


def _rate(
    model: ModelConfig, architecture: Architecture, prompts: PromptPlan, *, is_muon: bool
) -> float:
    """Returns the learning rate, in units of the size of what trains."""
    if not model.has_prompt:
        return _adapter_rate(architecture)
    if model.has_prompt_encoder:
        return _ENCODER_RATE
    rates = _DEEP_RATES if model.is_deep else _SHALLOW_RATES
    if not is_muon:
        return rates["adam"]
    if _takes_large_vectors(model, architecture, prompts):
        return _MUON_RATE_IN_FEW_LAYERS
    if model.is_deep:  # every layer's keys and values move at once, and their effects add up
        return rates["muon"] / max(1, _relative_depth(architecture))
    return rates["muon"]


def _adapter_rate(architecture: Architecture) -> float:
    """Returns a rate that falls with depth and width, since all the changes of a step add up."""
    depth, width = _relative_depth(architecture), architecture.hidden_size / _NARROW
    return _ADAPTER_RATE / (math.sqrt(max(1, depth)) * max(1, width))


def _has_both(model: ModelConfig) -> bool:
    return model.has_prompt and model.lora is not None


def _module_lr(prompts: PromptPlan) -> Rule | None:
    if prompts.external_widths:
        return Rule(_PROJECTOR_RATE / max(prompts.external_widths.values()) ** 0.5, 1)
    return Rule(_HEAD_RATE) if _has_head(prompts) else None


def _has_head(prompts: PromptPlan) -> bool:
    return any(OBJECTIVES[task.objective].has_head for task in prompts.tasks.values())


def _smallest_start(prompts: PromptPlan) -> float:
    """Returns the least RMS of any stored vectors that a prompt starts from."""
    starts = (task.prompt.get(EMBEDDINGS, np.empty(0)) for task in prompts.stored_starts.values())
    return min((math.sqrt(np.square(x).mean()) for x in starts if x.size), default=math.inf)


def warn_of_shallow_default(model: ModelConfig, architecture: Architecture) -> None:
    """Name the better method if the config names none, and the backbone has many layers."""
    is_open = "virtual_prompt_style" not in model.model_fields_set and model.restore_path is None
    if is_open and architecture.generates and _relative_depth(architecture) > 1:
        logger.warning(
            "model.virtual_prompt_style is prompt-tuning by default, which learns slowly through "
            "this many layers. Set deep-prompt-tuning, which scores far higher but has fewer "
            "exports, or set prompt-tuning to keep it."
        )


def _takes_large_vectors(
    model: ModelConfig, architecture: Architecture, prompts: PromptPlan
) -> bool:
    """Returns whether vectors far larger than embeddings work best."""
    is_shallow = model.virtual_prompt_style == "prompt-tuning"
    is_allowed = all(OBJECTIVES[x.objective].takes_large_vectors for x in prompts.tasks.values())
    return is_shallow and is_allowed and _relative_depth(architecture) <= 1


def _relative_depth(architecture: Architecture) -> float:
    """Returns 1 for the deepest of the small backbones, on which most rules were chosen."""
    # A decoder after an encoder only reads the prompt, so its layers count half.
    weight = 0.5 if architecture.has_encoder else 1
    return (architecture.encoder_layers + weight * architecture.decoder_layers) / _FEW_LAYERS
