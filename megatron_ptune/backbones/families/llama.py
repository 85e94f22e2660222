"""Llama-style decoders: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

from dataclasses import replace

from megatron_ptune.backbones.families.family import (
    Family,
    TensorSource,
    WeightMap,
    embedding_and_head,
    register,
)
from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.specs.architecture import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RotarySpec,
)

_LAYER_NAMES = {
    "attention.norm": ["input_layernorm"],
    "attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.output": ["self_attn.o_proj"],
    "mlp.norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
# What transformers assumes of an absent key. That may differ from what null means.
_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROTARY_TABLES = ("*inv_freq", "*.cos_cached", "*.sin_cached")


def describe(pretrained: Pretrained) -> Architecture:
    settings = Settings(pretrained)
    family = settings.get("model_type")
    settings.values = _DEFAULTS.get(family, _DEFAULTS["llama"]) | settings.values
    settings.require(use_sliding_window=False, rope_interleaved=False, partial_rotary_factor=1)
    mlp = MlpSpec(
        size=settings.size("intermediate_size"),
        activation=settings.activation("hidden_act", settings.get("hidden_act", "silu")),
        gated=True,
        bias=family == "llama" and settings.flag("mlp_bias", default=False),
    )
    norm = NormSpec("rms", settings.number("rms_norm_eps", 1e-6))
    attention = _attention(settings, norm)
    mixers = [replace(attention, window=window) for window in _windows(settings)]
    return Architecture(
        family=family,
        kind="decoder",
        vocab_size=settings.size("vocab_size"),
        hidden_size=settings.size("hidden_size"),
        layers=tuple(LayerSpec(mixer=mixer, mlp=mlp, norm=norm) for mixer in mixers),
        final_norm=norm,
        max_positions=settings.size("max_position_embeddings"),
        positions=None,
        tied_head=settings.flag("tie_word_embeddings", default=False),
    )


def _attention(settings: Settings, norm: NormSpec) -> AttentionSpec:
    family = settings.get("model_type")
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.size("head_dim", hidden_size // heads)
    has_bias = family in ("llama", "qwen3") and settings.flag("attention_bias", default=False)
    return AttentionSpec(
        heads=heads,
        key_heads=settings.size("num_key_value_heads", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        causal=True,
        rotary=_rotary(settings),
        query_key_norm=norm if family == "qwen3" else None,
        input_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
    )


def _windows(settings: Settings) -> list[int | None]:
    """Each layer's. Only Mistral's may slide."""
    family, count = settings.get("model_type"), settings.size("num_hidden_layers")
    has_window = family in ("llama", "mistral") and settings.get("sliding_window") is not None
    window = settings.size("sliding_window") if has_window else None
    kinds = settings.get("layer_types", [_SLIDING if has_window else _FULL] * count)
    if not isinstance(kinds, list) or len(kinds) != count:
        raise settings.malformed("layer_types", kinds, f"a list of {count} layers")
    for kind in kinds:
        if kind != _FULL and not (kind == _SLIDING and has_window):
            raise settings.unsupported("layer_types", kind)
    if family == "mistral":
        return [window if kind == _SLIDING else None for kind in kinds]
    # transformers' Llama heeds a window when it generates, and not when it trains.
    if window and _SLIDING in kinds and window < settings.size("max_position_embeddings"):
        hint = "Remove the key, or set model_type to mistral."
        raise settings.unsupported("sliding_window", window, hint)
    return [None] * count


def _rotary(settings: Settings) -> RotarySpec:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.get(key, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise settings.unsupported(key, given, "Supported: one set of values for all layers.")
    settings.values = settings.values | {f"{key}.{name}": value for name, value in given.items()}
    settings.require(**{f"{key}.partial_rotary_factor": 1})
    theta = settings.number(f"{key}.rope_theta", settings.number("rope_theta", 10_000))
    match given.get("rope_type", given.get("type", "default")):
        case "default":
            return RotarySpec(theta)
        case "linear":
            return RotarySpec(theta, settings.number(f"{key}.factor"))
        case "llama3":
            return RotarySpec(theta, settings.number(f"{key}.factor"), _wavelengths(settings, key))
        case kind:
            raise settings.unsupported(key, kind, "Supported: default, linear and llama3.")


def _wavelengths(settings: Settings, key: str) -> tuple[float, float]:
    name = "original_max_position_embeddings"
    context = settings.size(f"{key}.{name}", settings.size("max_position_embeddings"))
    context = settings.size(name, context)  # the top level's wins
    high, low = (settings.number(f"{key}.{end}_freq_factor") for end in ("high", "low"))
    return context / high, context / low


def weight_map(architecture: Architecture) -> WeightMap:
    weights = embedding_and_head(architecture, *_source("embed_tokens.weight").keys)
    weights["final_norm.weight"] = [_source("norm.weight")]
    for layer in range(architecture.num_layers):
        for ours, names in _LAYER_NAMES.items():
            for kind in ("weight", "bias"):
                sources = [_source(f"layers.{layer}.{name}.{kind}") for name in names]
                weights[f"layers.{layer}.{ours}.{kind}"] = sources
    return weights


def _source(name: str) -> TensorSource:
    return TensorSource(f"model.{name}", name)


register(
    Family(describe, weight_map, leftovers=_ROTARY_TABLES), "llama", "mistral", "qwen2", "qwen3"
)
