"""Llama-style decoders: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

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
    "attention.query": ["self_attn.q_proj"],
    "attention.key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.output": ["self_attn.o_proj"],
    "mlp.norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
_ROTARY_TABLES = ("*inv_freq", "*.cos_cached", "*.sin_cached")


def describe(pretrained: Pretrained) -> Architecture:
    settings = Settings(pretrained)
    family = settings.get("model_type")
    num_layers = settings.size("num_hidden_layers")
    settings.require(
        use_sliding_window=False,
        layer_types=["full_attention"] * num_layers,
        rope_interleaved=False,
        partial_rotary_factor=1,
    )
    mlp = MlpSpec(
        size=settings.size("intermediate_size"),
        activation=settings.activation("hidden_act", settings.get("hidden_act", "silu")),
        gated=True,
        bias=family == "llama" and settings.get("mlp_bias", False),
    )
    norm = NormSpec("rms", settings.get("rms_norm_eps", 1e-6))
    layer = LayerSpec(mixer=_attention(settings, norm), mlp=mlp, norm=norm)
    return Architecture(
        family=family,
        kind="decoder",
        vocab_size=settings.size("vocab_size"),
        hidden_size=settings.size("hidden_size"),
        layers=(layer,) * num_layers,
        final_norm=norm,
        max_positions=settings.size("max_position_embeddings", 2048),
        positions=None,
        tied_head=settings.get("tie_word_embeddings", False),
    )


def _attention(settings: Settings, norm: NormSpec) -> AttentionSpec:
    family = settings.get("model_type")
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.size("head_dim", 128 if family == "qwen3" else hidden_size // heads)
    has_bias = family in ("llama", "qwen3") and settings.get("attention_bias", False)
    return AttentionSpec(
        heads=heads,
        key_heads=settings.size("num_key_value_heads", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        causal=True,
        # For Mistral, null means no window and an absent key means the first release's.
        window=settings.values.get("sliding_window", 4096) if family == "mistral" else None,
        rotary=_rotary(settings),
        query_key_norm=norm if family == "qwen3" else None,
        input_bias=has_bias or family == "qwen2",
        output_bias=has_bias,
    )


def _rotary(settings: Settings) -> RotarySpec:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key, {})
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    if rope.get("partial_rotary_factor", 1) != 1:
        raise settings.unsupported(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"])
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return RotarySpec(theta)
        case "linear":
            return RotarySpec(theta, rope["factor"])
        case "llama3":
            context = rope["original_max_position_embeddings"]
            wavelengths = context / rope["high_freq_factor"], context / rope["low_freq_factor"]
            return RotarySpec(theta, rope["factor"], wavelengths)
        case kind:
            raise settings.unsupported(key, kind, "Supported: default, linear and llama3.")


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
