"""The text model inside a multimodal checkpoint, shown as a checkpoint of its own."""

import re
from typing import Any

from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.pretrained.renamed_weights import RenamedWeights

# Those that give text to their text model unchanged, with that one's type by default.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "llava": "llama",
    "llava_next": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_LLAMA_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
# LLaVA's configs leave out whatever has transformers' default.
_USUAL_SIZES = {
    "llama": _LLAMA_SIZES,
    "mistral": _LLAMA_SIZES | {"intermediate_size": 14336},
    "qwen2": _LLAMA_SIZES | {"intermediate_size": 22016, "vocab_size": 151936},
}
_OUTER_KEYS = ("eos_token_id", "quantization_config", "auto_map", "dtype", "torch_dtype")
_TEXT_KEY = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.*)|(lm_head\..*)")


def text_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the config of a multimodal checkpoint's text model; None for any other model."""
    kind, inner = config.get("model_type"), config.get("text_config")
    if not (isinstance(kind, str) and kind in TEXT_TYPES and isinstance(inner, dict)):
        return None
    inner = {"model_type": TEXT_TYPES[kind]} | inner
    inner = _USUAL_SIZES.get(str(inner["model_type"]), {}) | inner
    if config.get("tie_word_embeddings", kind.startswith(("gemma", "mistral3"))):
        inner["tie_word_embeddings"] = True
    return inner | {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}


def text_weights(whole: Weights) -> Weights:
    """Returns a multimodal checkpoint's weights, under the names that its text model has alone."""
    keys = {}
    for key in whole:
        if found := _TEXT_KEY.fullmatch(key):
            name = found[1] or found[2]
            keys[name if name.startswith("lm_head.") else f"model.{name}"] = key
    return RenamedWeights(whole, keys)
