"""The backbones that are timed, as settings of transformers' configs. Their weights are random."""

from benchmarks.markdown import Json

QWEN, EXPERTS, DELTA_NET = "Qwen2.5-7B", "Experts 6B", "DeltaNet 4B"
T5_11B, LLAMA_70B = "T5-11B", "Llama 3 70B"


def _decoder(
    family: str, *, layers: int, width: int, mlp: int, heads: tuple[int, int], vocab: int
) -> Json:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocab,
    }


def _t5(*, layers: int, width: int, mlp: int, heads: int, head_size: int, vocab: int) -> Json:
    return {
        "model_type": "t5",
        "num_layers": layers,
        "d_model": width,
        "d_ff": mlp,
        "num_heads": heads,
        "d_kv": head_size,
        "vocab_size": vocab,
        "decoder_start_token_id": 0,
    }


def _experts(*, count: int, per_token: int, size: int, head_size: int) -> Json:
    return {
        "num_experts": count,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,
        "head_dim": head_size,
    }


def _delta_net(*, key_heads: int, value_heads: int, size: int, attention_head_size: int) -> Json:
    """By default, every fourth layer attends instead."""
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "head_dim": attention_head_size,
    }


FULL_SHAPES = {
    # Those of TinyLlama, Llama 2 7B and T5-3B.
    "1B": _decoder("llama", layers=22, width=2048, mlp=5632, heads=(32, 4), vocab=32_000),
    "7B": _decoder("llama", layers=32, width=4096, mlp=11008, heads=(32, 32), vocab=32_000),
    "T5-3B": _t5(layers=24, width=1024, mlp=16384, heads=32, head_size=128, vocab=32_128),
    QWEN: _decoder("qwen2", layers=28, width=3584, mlp=18944, heads=(28, 4), vocab=152_064)
    | {"max_position_embeddings": 32_768},
    # With all of Qwen3-30B-A3B's 48 layers, there would be no room for a second copy as it loads.
    EXPERTS: _decoder("qwen3_moe", layers=8, width=2048, mlp=6144, heads=(32, 4), vocab=151_936)
    | _experts(count=128, per_token=8, size=768, head_size=128),
    DELTA_NET: _decoder(
        "qwen3_5_text", layers=32, width=2560, mlp=9216, heads=(16, 4), vocab=248_320
    )
    | _delta_net(key_heads=16, value_heads=32, size=128, attention_head_size=256),
}

LARGE_SHAPES = {
    T5_11B: _t5(layers=24, width=1024, mlp=65536, heads=128, head_size=128, vocab=32_128),
    LLAMA_70B: _decoder("llama", layers=80, width=8192, mlp=28672, heads=(64, 8), vocab=128_256),
}
"""These are only estimated."""


def _tiny(family: str, layers: int = 2) -> Json:
    return _decoder(family, layers=layers, width=64, mlp=64, heads=(2, 1), vocab=256)


TINY_SHAPES = {
    "tiny": _tiny("llama"),
    "T5-tiny": _t5(layers=2, width=32, mlp=64, heads=2, head_size=16, vocab=256),
    "Qwen-tiny": _tiny("qwen2"),
    "Experts-tiny": _tiny("qwen3_moe") | _experts(count=4, per_token=2, size=16, head_size=16),
    "DeltaNet-tiny": _tiny("qwen3_5_text", layers=4)
    | _delta_net(key_heads=1, value_heads=2, size=16, attention_head_size=16),
}
