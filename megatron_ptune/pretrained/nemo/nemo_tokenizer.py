"""The tokenizer that a NeMo backbone's config describes, with the tokens that NeMo adds to it."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive
from megatron_ptune.pretrained.tokenizer_conversion import convert_tokenizer, named_files, read_file
from megatron_ptune.pretrained.tokenizer_files import read_tokenizer
from megatron_ptune.specs.vocabulary import SpecialTokens, TokenizerSpec

_STOCK = {
    "GPT2BPETokenizer": "openai-community/gpt2",
    "BertWordPieceCase": "google-bert/bert-base-cased",
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
}
_BERT_NAMES = {"bos": "[CLS]", "eos": "[SEP]", "pad": "[PAD]"}
_USUAL_NAMES = {"bos": "<s>", "eos": "</s>", "pad": "<pad>"}


def is_t5(config: dict[str, Any]) -> bool:
    tokenizer, target = config.get("tokenizer") or {}, str(config.get("target"))
    return "encoder" in config or "num_sentinel_tokens" in tokenizer or "T5" in target


def nemo_tokenizer(archive: NemoArchive) -> TokenizerSpec:
    settings = archive.config.get("tokenizer") or {}
    library = settings.get("library")
    if library == "sentencepiece":
        path = archive.artifact(settings.get("model") or "tokenizer.model")
        backend = convert_tokenizer({"named.model": read_file(path)}, path, {})
        names, added = _role_pieces(path), []
        if is_t5(archive.config):
            names = _USUAL_NAMES | names
            added = ["<cls>", "<sep>", "<mask>", names["pad"], names["bos"], names["eos"]]
        added = _with_sentinels(added, settings)
    elif library in ("megatron", "huggingface"):
        backend, names = _named_tokenizer(archive, settings)
        added = _sentinels(settings)
    else:
        raise archive.error(f"its tokenizer.library is {library!r}, which is not implemented")
    if (archive.config.get("data") or {}).get("dataset_type") == "ul2":
        added += [f"<extra_id_{mode}>" for mode in "rsx"]
    added += names.values()
    backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    ids = {role: backend.token_to_id(token) for role, token in names.items()}
    special = SpecialTokens(ids.get("bos"), ids.get("eos"), ids.get("pad"), starts_with_bos=False)
    return TokenizerSpec(backend.to_str(), special)


def _role_pieces(path: Path) -> dict[str, str]:
    """The pieces that a SentencePiece model has for `bos`, `eos` and `pad`."""
    from sentencepiece import SentencePieceProcessor  # few runs need it

    model = SentencePieceProcessor(str(path))
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
    return {role: model.id_to_piece(id_) for role, id_ in ids.items() if id_ >= 0}


def _sentinels(settings: dict[str, Any]) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(settings.get("num_sentinel_tokens") or 0)]


def _with_sentinels(tokens: list[str], settings: dict[str, Any]) -> list[str]:
    """In the order in which NeMo adds them to a SentencePiece model, which gives them their ids."""
    sentinels = _sentinels(settings)
    if settings.get("add_sentinel_tokens_in_reverse_order"):
        sentinels.reverse()
    return sentinels + tokens if settings.get("add_sentinel_tokens_first") else tokens + sentinels


def _named_tokenizer(
    archive: NemoArchive, settings: dict[str, Any]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    kind, vocab, merges = (settings.get(key) for key in ("type", "vocab_file", "merge_file"))
    if vocab and merges:
        files = archive.artifact(vocab), archive.artifact(merges)
        names = dict.fromkeys(("bos", "eos"), "<|endoftext|>")
        return convert_tokenizer(named_files(*files), files[0], {}), names
    if vocab and "bert" in str(kind).lower():
        lowers = "LowerCase" in str(kind) or "uncased" in str(kind)
        path, casing = archive.artifact(vocab), json.dumps({"do_lower_case": lowers})
        contents = {"vocab.txt": read_file(path), "tokenizer_config.json": casing.encode()}
        return convert_tokenizer(contents, path, {"model_type": "bert"}), _BERT_NAMES
    folder = ModelFolder(_STOCK.get(str(kind), str(kind)), f"{archive.name}: tokenizer.type")
    stock = read_tokenizer(TokenizerConfig(), folder)
    backend = tokenizers.Tokenizer.from_str(stock.definition)
    ids = {role: getattr(stock.special, role) for role in _USUAL_NAMES}
    names = {role: str(backend.id_to_token(id_)) for role, id_ in ids.items() if id_ is not None}
    return backend, names
