"""The special tokens that frame a row, from the config and the backbone's own convention."""

from dataclasses import dataclass

from megatron_ptune.config.schema import DataConfig
from megatron_ptune.data.tokenizer import Tokenizer
from megatron_ptune.errors import UserError


@dataclass(frozen=True)
class Framing:
    """A decoder's row is `opening, input, answer, answer_closing`.

    An encoder reads `opening, input, source_closing`, and its decoder `decoder_opening, answer,
    answer_closing`.
    """

    max_length: int
    opening: tuple[int, ...]
    answer_closing: tuple[int, ...]
    source_closing: tuple[int, ...] = ()
    decoder_opening: tuple[int, ...] = ()

    @property
    def has_encoder(self) -> bool:
        return bool(self.decoder_opening)


def frame_rows(data: DataConfig, tokenizer: Tokenizer, decoder_start: int | None) -> Framing:
    """`decoder_start` is the backbone's own, or None if it has no encoder."""
    assert data.max_seq_length is not None
    special = tokenizer.special

    def token(id_: int | None, name: str, key: str) -> tuple[int]:
        if id_ is None:
            raise UserError(f"model.data.{key} needs {name}, which the tokenizer does not have.")
        return (id_,)

    def sentinel(index: int, key: str) -> tuple[int]:
        name = f"<extra_id_{index}>"
        return token(tokenizer.special_ids.get(name), name, key)

    opening = token(special.bos, "a BOS token", "add_bos") if data.add_bos else ()
    closing = token(special.eos, "an EOS token", "add_eos") if data.add_eos else ()
    if decoder_start is None:
        return Framing(data.max_seq_length, opening, closing)

    mask = sentinel(0, "add_sentinel_to_input") if data.add_sentinel_to_input else ()
    if data.decoder_starts_with_pad is None:
        start = (decoder_start,)
    elif data.decoder_starts_with_pad:
        start = token(special.pad, "a padding token", "decoder_starts_with_pad")
    else:
        start = token(special.bos, "a BOS token", "decoder_starts_with_pad: false")
    if data.add_eos_to_decoder_output:
        end = token(special.eos, "an EOS token", "add_eos_to_decoder_output")
    else:
        end = sentinel(1, "add_eos_to_decoder_output: false")
    return Framing(data.max_seq_length, opening, end, (*mask, *closing), (*start, *mask))
