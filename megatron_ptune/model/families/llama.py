"""Llama 2 and 3, Mistral, Qwen 2 and 3, Granite and SmolLM: they differ only in settings."""

from dataclasses import replace
from typing import Any

from megatron_ptune.config.specs.architecture import Architecture, LayerSpec
from megatron_ptune.model.families import llama_style, rope
from megatron_ptune.model.families.family import Family, register
from megatron_ptune.model.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "granite": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
}
_WITH_MLP_BIAS = ("llama", "granite", "smollm3")


def describe(pretrained: Pretrained) -> Architecture:
    """Returns the architecture of a Llama, or of one of its relatives."""
    settings = Settings(pretrained)
    family, count = settings.get("model_type"), settings.size("num_hidden_layers")
    settings.assume(**_DEFAULTS.get(family, _DEFAULTS["llama"]))
    settings.require(rope_interleaved=False)
    norm = llama_style.norm(settings)
    has_bias = family in _WITH_MLP_BIAS and settings.flag("mlp_bias", default=False)
    mlp = llama_style.mlp(settings, bias=has_bias)
    attention = llama_style.attention(settings, may_have_bias=family not in ("mistral", "qwen2"))
    attention = replace(
        attention,
        input_bias=attention.input_bias or family == "qwen2",
        query_key_norm=norm if family == "qwen3" else None,
    )
    rotary, rotates = rope.rotary(settings, attention.head_size), [True] * count
    if family == "smollm3":
        interval = settings.size("no_rope_layer_interval", 4)
        default = [number % interval != 0 for number in range(1, count + 1)]
        rotates = settings.layer_list("no_rope_layers", default, count)
    mixers = (
        replace(attention, window=window, rotary=rotary if has_rotary else None)
        for window, has_rotary in zip(_windows(settings, rotates), rotates, strict=True)
    )
    layers = [LayerSpec(mixer=mixer, mlp=mlp, norm=norm) for mixer in mixers]
    architecture = llama_style.decoder(settings, layers)
    return _with_multipliers(architecture, settings) if family == "granite" else architecture


def _windows(settings: Settings, rotates: list[bool]) -> list[int | None]:
    family, numbers = settings.get("model_type"), range(len(rotates))
    if family in ("qwen2", "qwen3", "smollm3"):
        is_on = settings.flag("use_sliding_window", default=False)
        first = settings.get("max_window_layers", 28)
        slides = [not rotates[n] if family == "smollm3" else n >= first for n in numbers]
        return llama_style.windows(
            settings, llama_style.window(settings) if is_on else None, slides
        )
    size = llama_style.window(settings)
    windows = llama_style.windows(settings, size, [True for _ in numbers])
    if family == "mistral":
        return windows
    # transformers' Llama heeds a window when it generates, and not when it trains.
    if size and any(windows) and size < settings.size("max_position_embeddings"):
        hint = "Remove the key, or set model_type to mistral."
        raise settings.unsupported("sliding_window", size, hint)
    return [None for _ in numbers]


def _with_multipliers(architecture: Architecture, settings: Settings) -> Architecture:
    """The architecture with Granite's multipliers."""
    scale, branch_scale = (settings.number(f"{x}_multiplier", 1) for x in ("attention", "residual"))
    layers = (
        replace(layer, mixer=replace(layer.self_attention, scale=scale), branch_scale=branch_scale)
        for layer in architecture.layers
    )
    return replace(
        architecture,
        layers=tuple(layers),
        input_scale=settings.number("embedding_multiplier", 1),
        head_scale=1 / settings.number("logits_scaling", 1),
    )


register(Family(describe, llama_style.weight_map, leftovers=llama_style.ROTARY_TABLES), *_DEFAULTS)
