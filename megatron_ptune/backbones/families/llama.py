"""Llama-style decoders: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.specs.architecture import Architecture, RotaryPositions, Source, WeightMap

_LAYER_NAMES = {
    "attention.norm": ["input_layernorm"],
    "attention.query": ["self_attn.q_proj"],
    "attention.key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.output": ["self_attn.o_proj"],
    "ffn.norm": ["post_attention_layernorm"],
    "ffn.up": ["mlp.gate_proj", "mlp.up_proj"],
    "ffn.down": ["mlp.down_proj"],
}


def describe(settings: Settings) -> Architecture:
    family = settings.get("model_type")
    layers = settings.size("num_hidden_layers")
    settings.require(
        use_sliding_window=False,
        layer_types=["full_attention"] * layers,
        rope_interleaved=False,
        partial_rotary_factor=1,
    )
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.size("head_dim", 128 if family == "qwen3" else hidden_size // heads)
    attention_bias = family in ("llama", "qwen3") and settings.get("attention_bias", False)
    return Architecture(
        family=family,
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=settings.size("intermediate_size"),
        heads=heads,
        key_heads=settings.size("num_key_value_heads", heads),
        head_size=head_size,
        decoder_layers=layers,
        max_positions=settings.size("max_position_embeddings", 2048),
        positions=_rotary_positions(settings),
        norm="rms",
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        activation=settings.activation("hidden_act", settings.get("hidden_act", "silu")),
        gated=True,
        input_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        ffn_bias=family == "llama" and settings.get("mlp_bias", False),
        attention_scale=head_size**-0.5,
        query_key_norm=family == "qwen3",
        # For Mistral, null means no window and an absent key means the first release's.
        window=settings.values.get("sliding_window", 4096) if family == "mistral" else None,
        tied_head=settings.get("tie_word_embeddings", False),
    )


def _rotary_positions(settings: Settings) -> RotaryPositions:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key, {})
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    if rope.get("partial_rotary_factor", 1) != 1:
        raise settings.unsupported(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"])
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return RotaryPositions(theta)
        case "linear":
            return RotaryPositions(theta, rope["factor"])
        case "llama3":
            context = rope["original_max_position_embeddings"]
            wavelengths = context / rope["high_freq_factor"], context / rope["low_freq_factor"]
            return RotaryPositions(theta, rope["factor"], wavelengths)
        case kind:
            raise settings.unsupported(key, kind, "Supported: default, linear and llama3.")


def weight_map(architecture: Architecture) -> WeightMap:
    def source(name: str) -> Source:
        return Source(f"model.{name}", name)

    embedding = source("embed_tokens.weight")
    return {
        "embedding.weight": [embedding],
        "final_norm.weight": [source("norm.weight")],
        "head.weight": [embedding if architecture.tied_head else Source("lm_head.weight")],
    } | {
        f"layers.{layer}.{ours}.{kind}": [source(f"layers.{layer}.{name}.{kind}") for name in names]
        for layer in range(architecture.num_layers)
        for ours, names in _LAYER_NAMES.items()
        for kind in ("weight", "bias")
    }
