"""A Llama-style backbone with random weights, for machines without a network."""

from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

_HEAD_SIZE = 64
_WIDTH_PER_LAYER = 128
_VOCABULARY = 32_000
_POSITIONS = 32_768


def write_random_backbone(folder: Path, size: str, data: Path) -> Path:
    """`size`, such as 350M or 7B, counts the layers' weights. The tokenizer is fitted to `data`."""
    parameters = float(size[:-1]) * {"M": 1e6, "B": 1e9}[size[-1].upper()]
    # A layer has about 12 × width² weights.
    layers = max(1, round((parameters / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)))
    return write_llama(folder, layers, layers * _WIDTH_PER_LAYER, data)


def write_llama(folder: Path, layers: int, width: int, data: Path) -> Path:
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=width,
        intermediate_size=8 * width // 3 // _HEAD_SIZE * _HEAD_SIZE,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_SIZE,
        max_position_embeddings=_POSITIONS,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    files = [str(data / "training.jsonl")]
    tokenizer.train(files, _VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
