"""A backbone's folder for each way in which a tokenizer is saved. None has weights."""

import json

import transformers

from tests.support.tokenizers import byte_level_bpe, sentencepiece_model, write_tokenizer

_SIZES = {"vocab_size": 500, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
_SIZES |= {"intermediate_size": 8, "num_key_value_heads": 2}
_CONFIGS = {
    "gpt2": {"vocab_size": 500, "n_embd": 8, "n_head": 2, "n_layer": 1},
    "t5": {"vocab_size": 500, "d_model": 8, "num_heads": 2, "num_layers": 1, "d_ff": 8},
    "roberta": _SIZES | {"type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"type_vocab_size": 1},
}
_LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}

# The model's type, its vocabulary's file, and its tokenizer_config.json.
KINDS = {
    "gpt2-added-tokens": ("gpt2", "vocab.json", None),
    "gpt2-json-prefix-space": ("gpt2", "tokenizer.json", {"add_prefix_space": True}),
    "qwen2": ("qwen2", "vocab.json", None),
    "llama": ("llama", "tokenizer.model", _LLAMA | {"legacy": False}),
    "llama-legacy": ("llama", "tokenizer.model", _LLAMA | {"legacy": True}),
    "t5": ("t5", "spiece.model", {"extra_ids": 4}),
    "bert-cased": ("bert", "vocab.txt", {"do_lower_case": False, "tokenize_chinese_chars": False}),
    "bert": ("bert", "vocab.txt", None),
    "roberta": ("roberta", "vocab.json", None),
    "xlm-roberta": ("xlm-roberta", "sentencepiece.bpe.model", None),
}


def write_tokenizer_folder(folder, kind):
    model_type, filename, settings = KINDS[kind]
    if model_type == "xlm-roberta":
        (folder / filename).write_bytes(sentencepiece_model("fairseq"))
    else:
        write_tokenizer(folder, filename)
    if model_type == "roberta":
        vocabulary = byte_level_bpe().get_vocab()
        for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>"):
            vocabulary[token] = len(vocabulary)
        (folder / filename).write_text(json.dumps(vocabulary))
    if kind == "gpt2-added-tokens":
        added = {"<part>": byte_level_bpe().get_vocab_size()}
        (folder / "added_tokens.json").write_text(json.dumps(added))
    if settings is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = _CONFIGS.get(model_type, _SIZES) | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reference_tokenizer(folder, **options):
    return transformers.AutoTokenizer.from_pretrained(folder, **options)
