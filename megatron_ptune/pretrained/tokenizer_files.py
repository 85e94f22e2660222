"""Finding a backbone's tokenizer, or the one that the config names, and its special tokens."""

from pathlib import Path
from typing import Any

import tokenizers

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.pretrained import vocabularies
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.specs.vocabulary import SpecialTokens, TokenizerSpec
from megatron_ptune.utils.errors import UserError

_T5_SENTINELS = 100
_USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<|endoftext|>", "[CLS]"),
    "eos": ("</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "pad": ("<pad>", "[PAD]"),
}


def read_tokenizer(choice: TokenizerConfig, backbone: ModelFolder) -> TokenizerSpec:
    model_settings = backbone.settings("config.json")
    family = model_settings.get("model_type")
    sentinels = _T5_SENTINELS if family == "t5" else 0
    settings: dict[str, Any] = {"extra_ids": sentinels}
    if choice.model is not None:
        backend = _read_one_file(Path(choice.model).expanduser(), settings)
    elif choice.vocab_file is not None and choice.merge_file is not None:
        files = Path(choice.vocab_file).expanduser(), Path(choice.merge_file).expanduser()
        backend = vocabularies.read_byte_level_bpe(*files, settings)
    else:
        folder = tokenizer_folder(choice, backbone)
        settings |= folder.settings("special_tokens_map.json")
        settings |= folder.settings("tokenizer_config.json")
        backend = _read_folder(folder, settings)
    _add_declared_tokens(backend, settings)

    # config.json's ids are those of the backbone's own vocabulary, and say nothing of another.
    model_ids = model_settings if choice == TokenizerConfig() else {}
    bos, eos, pad = (_find_special(role, backend, settings, model_ids) for role in _USUAL_NAMES)
    backend.add_special_tokens(
        [
            tokenizers.AddedToken(backend.id_to_token(id_), normalized=False)
            for id_ in (bos, eos, pad)
            if id_ is not None and not _is_special(backend, id_)
        ]
    )
    starts_with_bos = _adds_bos(backend, bos, family)
    starts_with_bos = bos is not None and bool(settings.get("add_bos_token", starts_with_bos))
    return TokenizerSpec(backend.to_str(), SpecialTokens(bos, eos, pad, starts_with_bos))


def tokenizer_folder(choice: TokenizerConfig, backbone: ModelFolder) -> ModelFolder:
    return backbone if choice.type is None else ModelFolder(choice.type, "model.tokenizer")


def _read_folder(folder: ModelFolder, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    for filename in ("tokenizer.json", "spiece.model", "tokenizer.model"):
        path = folder.find(filename)
        if path is not None:
            return _read_one_file(path, settings)
    vocab = folder.find("vocab.json")
    if vocab is not None:
        return vocabularies.read_byte_level_bpe(vocab, folder.require("merges.txt"), settings)
    vocab = folder.find("vocab.txt")
    if vocab is not None:
        return _read_one_file(vocab, settings)
    raise UserError(
        f"{folder.name} has no tokenizer: no tokenizer.json, spiece.model, tokenizer.model, "
        "vocab.json or vocab.txt. Name one in model.tokenizer."
    )


def _read_one_file(path: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if path.suffix == ".json":
        return vocabularies.read_tokenizer_json(path)
    if path.suffix == ".txt":
        lowers, strips = settings.get("do_lower_case", True), settings.get("strip_accents")
        return vocabularies.read_wordpiece(path, lowers=lowers, strips_accents=strips)
    return vocabularies.read_sentencepiece(path, settings["extra_ids"])


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """tokenizer_config.json lists the tokens that were added to a bare vocabulary."""
    present = backend.get_added_tokens_decoder()
    declared = {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    for id_ in sorted(declared.keys() - present.keys()):
        token = tokenizers.AddedToken(**declared[id_])
        backend.add_tokens([token])
        if backend.token_to_id(token.content) != id_:
            raise UserError(
                f"tokenizer_config.json gives {token.content!r} the id {id_}, which does not fit "
                "the vocabulary. Use the model's tokenizer.json."
            )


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
    return next((id_ for id_ in candidates if id_ is not None and 0 <= id_ < size), None)


def _adds_bos(backend: tokenizers.Tokenizer, bos: int | None, family: str | None) -> bool:
    """A tokenizer.json says so in its post-processor. For a bare vocabulary, the family decides."""
    if backend.post_processor is not None:
        backend.no_padding()
        encoding = backend.encode("a")
        return bool(encoding.ids[:1] == [bos] and encoding.special_tokens_mask[0] == 1)
    if family in ("llama", "mistral"):
        return _is_sentencepiece(backend)
    return "bert" in str(family)


def _is_special(backend: tokenizers.Tokenizer, id_: int) -> bool:
    token = backend.get_added_tokens_decoder().get(id_)
    return token is not None and bool(token.special)


def _is_sentencepiece(backend: tokenizers.Tokenizer) -> bool:
    return backend.pre_tokenizer is None
