"""The kinds of tokenizer file, each read into a `tokenizers.Tokenizer`."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from megatron_ptune.utils.errors import UserError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's stand-in
_QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer_json(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} cannot be read as a tokenizer.json ({error}).") from None


def read_byte_level_bpe(vocab: Path, merges: Path, settings: dict[str, Any]) -> Tokenizer:
    """vocab.json with merges.txt. How words are split follows `settings["tokenizer_class"]`."""
    try:
        tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:
        raise UserError(f"{vocab} and {merges} are not a BPE vocabulary ({error}).") from None
    kind = settings.get("tokenizer_class", "GPT2Tokenizer").removesuffix("Fast")
    if kind not in ("GPT2Tokenizer", "RobertaTokenizer", "Qwen2Tokenizer"):
        raise UserError(f"{vocab}: a {kind} is not supported without its tokenizer.json.")
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=kind != "Qwen2Tokenizer"
    )
    if kind == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORD), behavior="isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    else:
        tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def read_sentencepiece(path: Path, sentinels: int) -> Tokenizer:
    """A SentencePiece model, followed by T5's `<extra_id_i>` tokens in descending order."""
    # Most models have a tokenizer.json, and should not wait for these imports.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except (DecodeError, OSError) as error:
        raise UserError(f"{path} cannot be read as a SentencePiece model ({error}).") from None
    if not proto.pieces or proto.trainer_spec.treat_whitespace_as_suffix:
        raise UserError(f"{path} is empty, or sets the unsupported treat_whitespace_as_suffix.")

    tokenizer = Tokenizer(_sentencepiece_model(proto, path))
    tokenizer.normalizer = _sentencepiece_normalizer(proto.normalizer_spec)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)

    kinds = ModelProto.SentencePiece
    special = [p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)]
    special += [f"<extra_id_{index}>" for index in reversed(range(sentinels))]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return tokenizer


def role_pieces(path: Path) -> dict[str, str]:
    """The pieces that a SentencePiece model has for `bos`, `eos` and `pad`."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(str(path))
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
    return {role: model.id_to_piece(id_) for role, id_ in ids.items() if id_ >= 0}


def read_wordpiece(path: Path, *, lowers: bool, strips_accents: bool | None = None) -> Tokenizer:
    """BERT's vocab.txt."""
    try:
        tokenizer = Tokenizer(models.WordPiece.from_file(str(path), unk_token="[UNK]"))
    except Exception as error:
        raise UserError(f"{path} is not a WordPiece vocabulary ({error}).") from None
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    present = [token for token in special if tokenizer.token_to_id(token) is not None]
    for token in ("[UNK]", "[CLS]", "[SEP]"):
        if token not in present:
            raise UserError(f"{path} has no {token}. Use the vocab.txt that came with the model.")
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowers, strip_accents=strips_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(present)
    return tokenizer


def _sentencepiece_model(proto: Any, path: Path) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
    if spec.model_type != spec.BPE:
        raise UserError(f"{path}: only unigram and BPE SentencePiece models are supported.")
    # SentencePiece stores no merges: it joins the pair that makes the best-scoring piece.
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    merges = [
        (piece.piece[:cut], piece.piece[cut:])
        for piece in sorted(proto.pieces, key=lambda piece: -piece.score)
        if piece.type in (piece.NORMAL, piece.USER_DEFINED)
        for cut in range(1, len(piece.piece))
        if piece.piece[:cut] in ids and piece.piece[cut:] in ids
    ]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback
    )


def _sentencepiece_normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
