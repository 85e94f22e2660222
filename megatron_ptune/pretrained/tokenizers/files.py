"""Finding a backbone's tokenizer, or the one that the config names, and its special tokens."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.vocabulary import SpecialTokens, TokenizerSpec
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.tokenizers.conversion import (
    convert_tokenizer,
    named_files,
    read_file,
    read_tokenizer_json,
)
from megatron_ptune.utils.errors import NoTokenizerError

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = (
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
_USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<|endoftext|>", "[CLS]"),
    "eos": ("</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "pad": ("<pad>", "[PAD]"),
}


def read_tokenizer(choice: TokenizerConfig, backbone: ModelFolder) -> TokenizerSpec:
    """Returns the backbone's tokenizer, or the one that `choice` names."""
    named = choice.model or choice.vocab_file
    if named is None:
        folder = backbone if choice.type is None else ModelFolder(choice.type, "model.tokenizer")
        backend, settings = _read_folder(folder, backbone), _settings(folder)
    else:
        merges = None if choice.merge_file is None else Path(choice.merge_file).expanduser()
        backend, settings = _read_named(Path(named).expanduser(), merges, backbone)

    # config.json's ids are those of the backbone's own vocabulary, and say nothing of another.
    config = backbone.settings("config.json")
    model_ids = config if choice == TokenizerConfig() else {}
    bos, eos, pad = (_find_special(role, backend, settings, model_ids) for role in _USUAL_NAMES)
    backend.add_special_tokens(
        [
            tokenizers.AddedToken(backend.id_to_token(id_), normalized=False)
            for id_ in (bos, eos, pad)
            if id_ is not None and not _is_special(backend, id_)
        ]
    )
    starts_with_bos = bos is not None and _adds_bos(backend, bos, config.get("model_type"))
    return TokenizerSpec(backend.to_str(), SpecialTokens(bos, eos, pad, starts_with_bos))


def _read_folder(folder: ModelFolder, backbone: ModelFolder) -> tokenizers.Tokenizer:
    whole = folder.find("tokenizer.json")
    paths = [whole] if whole else list(filter(None, map(folder.find, _VOCABULARIES)))
    if not paths:
        raise NoTokenizerError(
            f"{folder.name} has no tokenizer: no tokenizer.json, SentencePiece model, vocab.json "
            "or vocab.txt. Name one in model.tokenizer."
        )
    if paths[0].name == "vocab.json":
        paths.append(folder.require("merges.txt"))
    settings = _settings_files(folder)
    if whole and not settings:
        return read_tokenizer_json(whole)
    # transformers rebuilds even a tokenizer.json, from its class and these settings.
    files = settings | {path.name: read_file(path) for path in paths}
    config = folder.settings("config.json") or backbone.settings("config.json")
    return convert_tokenizer(files, paths[0], config, "" if folder.is_local else folder.name)


def _read_named(
    path: Path, merges: Path | None, backbone: ModelFolder
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Returns a file's tokenizer, made with the settings beside it or else the backbone's."""
    if path.suffix == ".json" and merges is None:
        return read_tokenizer_json(path), {}
    files = named_files(path, merges)
    beside = ModelFolder(str(path.absolute().parent), "model.tokenizer")
    config = beside.settings("config.json") or backbone.settings("config.json")
    if settings := _settings_files(beside):
        return convert_tokenizer(files | settings, path, config), _settings(beside)
    # Such as casing. The backbone's added tokens have ids in its own vocabulary only.
    options = backbone.settings("tokenizer_config.json")
    options = {
        key: x for key, x in options.items() if key == "tokenizer_class" or isinstance(x, int)
    }
    files["tokenizer_config.json"] = json.dumps(options).encode()
    return convert_tokenizer(files, path, config), {}


def _settings_files(folder: ModelFolder) -> dict[str, bytes]:
    """Returns a tokenizer's files of settings in UTF-8, however they were saved."""
    files = {}
    for name in _SETTINGS:
        if content := folder.settings(name):
            content.pop("chat_template", None)  # it decides no token, so needs no new conversion
            files[name] = json.dumps(content).encode()
    return files


def _settings(folder: ModelFolder) -> dict[str, Any]:
    return folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")


def _find_special(
    role: str, backend: tokenizers.Tokenizer, settings: dict[str, Any], model_ids: dict[str, Any]
) -> int | None:
    named = settings.get(f"{role}_token")
    named = named.get("content") if isinstance(named, dict) else named
    numbered = model_ids.get(f"{role}_token_id")
    candidates = [
        backend.token_to_id(named) if named else None,
        *(numbered if isinstance(numbered, list) else [numbered]),
        *(backend.token_to_id(name) for name in _USUAL_NAMES[role]),
    ]
    size = backend.get_vocab_size()
    return next((id_ for id_ in candidates if isinstance(id_, int) and 0 <= id_ < size), None)


def _adds_bos(backend: tokenizers.Tokenizer, bos: int, family: str | None) -> bool:
    """The post-processor says so. Without one, the family decides."""
    if backend.post_processor is None:
        return "bert" in str(family)
    backend.no_padding()
    encoding = backend.encode("a")
    return bool(encoding.ids[:1] == [bos] and encoding.special_tokens_mask[0] == 1)


def _is_special(backend: tokenizers.Tokenizer, id_: int) -> bool:
    token = backend.get_added_tokens_decoder().get(id_)
    return token is not None and bool(token.special)
