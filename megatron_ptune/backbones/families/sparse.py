"""Mixtral and Qwen3-MoE: Llama's layers, with experts in place of the MLP."""

from dataclasses import replace
from typing import Any

from megatron_ptune.backbones.families import llama_style, rope
from megatron_ptune.backbones.families.family import Family, WeightMap, register
from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.specs.architecture import Architecture, ExpertsSpec, LayerSpec, MlpSpec

_DEFAULTS: dict[str, dict[str, Any]] = {
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
# The block, and an expert's gate, up and down projections.
_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}


def describe(pretrained: Pretrained) -> Architecture:
    settings = Settings(pretrained)
    is_qwen = settings.get("model_type") == "qwen3_moe"
    settings.assume(**_DEFAULTS[settings.get("model_type")])
    settings.alias(num_local_experts="num_experts")
    settings.require(layer_types=None)
    norm, attention = (
        llama_style.norm(settings),
        llama_style.attention(settings, may_have_bias=is_qwen),
    )
    slides = not is_qwen or settings.flag("use_sliding_window", default=False)
    attention = replace(
        attention,
        rotary=rope.rotary(settings, attention.head_size),
        window=llama_style.window(settings) if slides else None,
        query_key_norm=norm if is_qwen else None,
    )
    mlps = _mlps(settings, is_qwen=is_qwen)
    return llama_style.decoder(
        settings, [LayerSpec(mixer=attention, mlp=x, norm=norm) for x in mlps]
    )


def _mlps(settings: Settings, *, is_qwen: bool) -> list[MlpSpec]:
    count, per_token = settings.size("num_experts"), settings.size("num_experts_per_tok")
    if per_token > count:
        raise settings.malformed("num_experts_per_tok", per_token, f"a number up to {count}")
    normalizes = not is_qwen or settings.flag("norm_topk_prob", default=False)
    dense, layers = llama_style.mlp(settings), range(settings.size("num_hidden_layers"))
    sparse = replace(dense, experts=ExpertsSpec(count, per_token, normalizes))
    if not is_qwen:
        return [sparse for _ in layers]
    sparse = replace(sparse, size=settings.size("moe_intermediate_size"))
    step, dense_layers = (
        settings.size("decoder_sparse_step", 1),
        settings.get("mlp_only_layers", []),
    )
    return [dense if n in dense_layers or (n + 1) % step else sparse for n in layers]


def weight_map(architecture: Architecture) -> WeightMap:
    weights = llama_style.weight_map(architecture)
    block, gate, up, down = _NAMES[architecture.family]
    for number, layer in enumerate(architecture.layers):
        if layer.mlp.experts is None:
            continue
        experts = [f"{block}.experts.{expert}" for expert in range(layer.mlp.experts.count)]
        names = {
            "mlp.router": [f"{block}.gate"],
            "mlp.up": [f"{expert}.{part}" for expert in experts for part in (gate, up)],
            "mlp.down": [f"{expert}.{down}" for expert in experts],
        }
        weights |= llama_style.layer_weights(number, names)
    return weights


register(Family(describe, weight_map, leftovers=llama_style.ROTARY_TABLES), *_DEFAULTS)
