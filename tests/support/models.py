"""Tiny random backbones of each family, written by transformers."""

import io
import json
import re
from contextlib import redirect_stderr

import torch
from safetensors.torch import load_file, save_file

from benchmarks.peer import load_model
from tests.support.tokenizers import write_tokenizer

VOCAB_SIZE = 367  # odd, so that TP has to pad it
HIDDEN_SIZE = 24

_LLAMA = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_BYTE_LEVEL = {"bos_token_id": 0, "eos_token_id": 0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_T5 = {
    "d_model": HIDDEN_SIZE,
    "d_kv": 8,
    "d_ff": 40,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
_GPT2 = {"n_embd": HIDDEN_SIZE, "n_head": 4, "n_layer": 4, "n_positions": 96} | _BYTE_LEVEL
MODELS = {
    "gpt2": ("gpt2", "vocab.json", _GPT2),
    "llama2": (
        "llama",
        "tokenizer.model",
        _LLAMA
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "llama3": (
        "llama",
        "tokenizer.json",
        _LLAMA | _BYTE_LEVEL | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
    ),
    "mistral": ("mistral", "tokenizer.model", _LLAMA | {"sliding_window": 13, "head_dim": 8}),
    "qwen2": ("qwen2", "tokenizer.json", _LLAMA | _BYTE_LEVEL),
    "qwen3": ("qwen3", "tokenizer.json", _LLAMA | _BYTE_LEVEL | {"head_dim": 10}),
    "t5": ("t5", "spiece.model", _T5),
    "flan-t5": (
        "t5",
        "spiece.model",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24, "beta_fast": 3}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
_BYTES = _LLAMA | _BYTE_LEVEL | {"pad_token_id": None}
_GEMMA = _BYTES | {"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window": 7}
_ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_key_value_heads": 1,
    "head_dim": 8,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
}
# Their tests are few, since each differs from one of `MODELS` only within its layers.
VARIANTS = {
    "gemma2": (
        "gemma2",
        "tokenizer.json",
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", "tokenizer.json", _GEMMA | {"layer_types": _ALTERNATING}),
    "phi3": (
        "phi3",
        "tokenizer.json",
        _BYTES
        | {"original_max_position_embeddings": 22, "sliding_window": 15}
        | {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.7}},
    ),
    "neox": (
        "gpt_neox",
        "tokenizer.json",
        {k: x for k, x in _BYTES.items() if "key_value" not in k} | {"rotary_pct": 0.4},
    ),
    "granite": (
        "granite",
        "tokenizer.json",
        _BYTES
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
        | {"attention_multiplier": 0.3, "rope_parameters": _YARN},
    ),
    "smollm3": (
        "smollm3",
        "tokenizer.json",
        _BYTES | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    ),
    "mixtral": ("mixtral", "tokenizer.json", _BYTES | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        "tokenizer.json",
        _BYTES
        | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
        | {"mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", "tokenizer.json", _BYTES | _HYBRID),
    "qwen3_5-moe": (
        "qwen3_5_moe_text",
        "tokenizer.json",
        _BYTES
        | _HYBRID
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        | {"shared_expert_intermediate_size": 20},
    ),
    "mt5": ("mt5", "spiece.model", _T5),
}
# Heads that TP=2 or TP=4 has to repeat, with queries that it has to pad.
_THREE_TO_ONE = {"num_attention_heads": 3, "num_key_value_heads": 1}
_SIX_TO_TWO = {"num_attention_heads": 6, "head_dim": 10}
FEW_KEY_HEADS = {
    "qwen2-3to1": ("qwen2", "tokenizer.json", _LLAMA | _BYTE_LEVEL | _THREE_TO_ONE),
    "qwen3-6to2": ("qwen3", "tokenizer.json", _LLAMA | _BYTE_LEVEL | _SIX_TO_TWO),
}
_BERT = {k: x for k, x in _LLAMA.items() if "token" not in k and "key_value" not in k}
READERS = {
    "bert": ("bert", "vocab.txt", _BERT),
    "distilbert": (
        "distilbert",
        "vocab.txt",
        {"dim": HIDDEN_SIZE, "hidden_dim": 40, "n_layers": 3, "n_heads": 4},
    ),
    "modernbert": (
        "modernbert",
        "tokenizer.json",
        _BERT | _BYTE_LEVEL | {"local_attention": 6, "pad_token_id": 0},
    ),
    "megatron-bert": ("megatron-bert", "vocab.txt", _BERT),
    "roberta": ("roberta", "tokenizer.json", _BERT | _BYTE_LEVEL | {"type_vocab_size": 1}),
}


_SLIM = {
    "gpt2": {"n_layer": 2, "n_head": 2},
    "bert": {"num_hidden_layers": 2, "num_attention_heads": 2},
    "t5": {"num_layers": 1, "num_heads": 2},
}


def write_model(folder, name, seed=0, **changes):
    """With `slim-` before the name it has fewer layers and heads, for Triton's slow interpreter.

    With `sharp-`, layer 1 has large attention logits. `any-` stands before any causal model type.
    """
    import transformers

    if name.startswith("any-"):
        from tests.support.any_decoder import write_any

        return write_any(folder, name.removeprefix("any-"), **changes)
    is_slim, name = name.startswith("slim-"), name.removeprefix("slim-")
    is_sharp, name = name.startswith("sharp-"), name.removeprefix("sharp-")
    family, tokenizer_kind, settings = (MODELS | VARIANTS | FEW_KEY_HEADS | READERS)[name]
    if is_slim:
        settings = settings | _SLIM.get(family, {"num_hidden_layers": 2})
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB_SIZE, **settings | changes)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    if name in READERS:
        kind = "AutoModel" if name == "roberta" else "AutoModelForMaskedLM"
    model = getattr(transformers, kind).from_config(config)
    if name == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # The library's own start has zero biases and unit norms, which would hide a wrong map.
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + is_gain)
            if key.endswith("A_log"):  # or a state would be forgotten within a few tokens
                parameter -= 3
            if is_sharp and "layers.1.self_attn.q_proj" in key:
                parameter *= 20
    with redirect_stderr(io.StringIO()):  # its progress bar, in whichever test comes first
        model.save_pretrained(folder)
    if name == "flan-t5":
        edit_config(folder, tie_word_embeddings=False, scale_decoder_outputs=None)
    write_tokenizer(folder, tokenizer_kind)
    return folder


def edit_config(folder, **changes):
    """A value of None removes the key."""
    path = folder / "config.json"
    settings = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({k: v for k, v in settings.items() if changes.get(k, 0) is not None})
    )


def edit_weights(folder, changes):
    """A value of None removes the tensor."""
    path = folder / "model.safetensors"
    weights = load_file(path) | changes
    save_file({k: v.clone() for k, v in weights.items() if v is not None}, path, {"format": "pt"})


def hold_tables(folder, keys, *, equal=False):
    """Leave the file only these of its tied tables: copies of the embedding, or each its own."""
    weights = load_file(folder / "model.safetensors")
    name = next(key for key in weights if re.search("wte|embed_tokens|shared|word_emb", key))
    generator = torch.Generator().manual_seed(1)
    tables = {key: weights[name].clone() for key in keys}
    if not equal:
        for table in tables.values():
            # The first TP rank's rows stay equal, so the ranks see different things.
            table[VOCAB_SIZE // 2 + 1 :].normal_(std=0.2, generator=generator)
    edit_weights(folder, {name: None} | tables)
    return folder


def overflow_float16(folder):
    """Make a T5's MLPs give outputs beyond float16's range, as the published models' do."""
    weights = load_file(folder / "model.safetensors")
    edit_weights(folder, {key: 3e4 * x for key, x in weights.items() if ".wo." in key})
    return folder


def load_reference(path):
    return load_model(str(path))
