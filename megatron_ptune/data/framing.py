"""The special tokens that frame a row, from the config and the backbone's own convention."""

import logging
from dataclasses import dataclass

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.pretrained.tokenizer_files import tokenizer_folder
from megatron_ptune.specs.architecture import Architecture, RelativePositions
from megatron_ptune.tokenization.chat_template import read_chat_format
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Framing:
    """A decoder's row is `opening, input, answer, answer_closing`.

    An encoder reads `opening, input, source_closing`, and its decoder `decoder_opening, answer,
    answer_closing`.
    """

    max_length: int
    vocab_size: int
    opening: tuple[int, ...]
    answer_closing: tuple[int, ...]
    source_closing: tuple[int, ...] = ()
    decoder_opening: tuple[int, ...] = ()
    opens_after_prompt: bool = False

    @property
    def has_encoder(self) -> bool:
        return bool(self.decoder_opening)


def settle_row_format(
    model: ModelConfig, pretrained: Pretrained, architecture: Architecture, tokenizer: Tokenizer
) -> None:
    folder = pretrained.folder
    data, positions = model.data, architecture.max_positions
    if data.add_bos is None:
        data.add_bos = tokenizer.special.starts_with_bos
    if data.add_sentinel_to_input is None and architecture.has_encoder:
        data.add_sentinel_to_input = pretrained.ends_input_with_sentinel
    if (
        architecture.has_encoder
        and data.decoder_starts_with_pad is False
        and tokenizer.special.bos is None
    ):
        logger.warning(
            "The tokenizer has no BOS, so the decoder starts with the backbone's own token."
        )
        data.decoder_starts_with_pad = None
    data.max_seq_length = data.max_seq_length or positions
    if data.max_seq_length > positions and not isinstance(
        architecture.positions, RelativePositions
    ):
        logger.warning(
            f"max_seq_length is lowered to {positions}, the positions that the backbone has."
        )
        data.max_seq_length = positions
    if model.decoder_seq_length is not None and not architecture.has_encoder:
        raise UserError("model.decoder_seq_length is T5's. Use model.inference.tokens_to_generate.")
    for task in model.task_templates:
        if architecture.generates != (task.objective == "generation"):
            others = "classification, token-classification or retrieval"
            raise UserError(
                f"The task {task.taskname!r} has the objective {task.objective}, but on "
                f"{folder.name} it must be {'generation' if architecture.generates else others}."
            )
        if task.is_chat and architecture.has_encoder:
            raise UserError(f"T5 has no chat. Give the task {task.taskname!r} a prompt_template.")
        if task.is_chat and task.chat_format is None:
            source = tokenizer_folder(model.tokenizer, folder)
            task.chat_format = read_chat_format(task, source, tokenizer)
        if architecture.has_encoder and task.answer_field is None:
            raise UserError(
                f"The task {task.taskname!r} has no answer_field, which T5's decoder needs. Name "
                "the field that ends its template."
            )


def frame_rows(data: DataConfig, tokenizer: Tokenizer, architecture: Architecture) -> Framing:
    assert data.max_seq_length is not None
    special, decoder_start = tokenizer.special, architecture.decoder_start
    limits = data.max_seq_length, architecture.vocab_size

    def token(id_: int | None, name: str, key: str) -> tuple[int]:
        if id_ is None:
            raise UserError(f"model.data.{key} needs {name}, which the tokenizer does not have.")
        return (id_,)

    def sentinel(index: int, key: str) -> tuple[int]:
        name = f"<extra_id_{index}>"
        return token(tokenizer.special_ids.get(name), name, key)

    opening = token(special.bos, "a BOS token", "add_bos") if data.add_bos else ()
    closing = token(special.eos, "an EOS token", "add_eos") if data.add_eos else ()
    if not architecture.generates:
        return Framing(*limits, opening, (), closing, opens_after_prompt=data.bos_after_prompt)
    if decoder_start is None:
        return Framing(*limits, opening, closing, opens_after_prompt=data.bos_after_prompt)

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
    return Framing(*limits, opening, end, (*mask, *closing), (*start, *mask), data.bos_after_prompt)
