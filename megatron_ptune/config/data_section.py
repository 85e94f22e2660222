"""`model.tokenizer` and `model.data`: the rows, and how they become tokens."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatron_ptune.config.section import (
    Integer,
    Name,
    Names,
    Positive,
    Processes,
    Section,
    Share,
    Size,
)


class TokenizerConfig(Section):
    """The tokenizer to use in place of the backbone's own."""

    type: Name | None = None
    model: Name | None = None
    vocab_file: Name | None = None
    merge_file: Name | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = self.changed("type", "model", "vocab_file", "merge_file")
        if given not in ([], ["type"], ["model"], ["vocab_file", "merge_file"]):
            raise ValueError(
                f"has {' and '.join(given)}. Give one of: type (a hub name or folder), model "
                "(a tokenizer.json or SentencePiece file), or vocab_file with merge_file"
            )
        return self


class DataAccessConfig(Section):
    """The keys of `model.data` that inference reads too."""

    max_seq_length: Annotated[Integer, Field(ge=1)] | None = None  # transformers' 1e30 is none
    columns: Names = ()
    encoding: Name | None = None
    test_audio_path: Names = ()
    index_mapping_dir: Name | None = None
    memmap_workers: Processes | None = None

    @field_validator("encoding")
    @classmethod
    def _codec_name(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # codecs.lookup alone would take base64 too
        except (LookupError, ValueError):
            raise ValueError(
                f"{name!r} is no encoding. Give one of Python's, such as cp1250 or shift_jis"
            ) from None
        return codecs.lookup(name).name


class DataConfig(DataAccessConfig):
    """A run's data files, their order, and the special tokens around each row."""

    train_ds: Names = ()
    validation_ds: Names = ()
    test_ds: Names = ()
    dataset_root: Name | None = None
    train_manifest: Names = ()
    validation_manifest: Names = ()
    test_manifest: Names = ()
    train_audio_path: Names = ()
    validation_audio_path: Names = ()
    train_weights: tuple[Positive, ...] = ()
    validation_share: Share = 0.0
    keep_held_out: bool = False
    parent_ds: Names = ()
    held_out_ds: Names = ()
    seen_ds: Names = ()
    skip_bad_rows: bool = False
    shuffle: bool = True
    group_size: Size | None = None
    add_bos: bool | None = None
    bos_after_prompt: bool = False
    add_eos: bool = True
    add_sentinel_to_input: bool | None = None
    add_eos_to_decoder_output: bool = True
    decoder_starts_with_pad: bool | None = None
    tokenization_version: Literal[1, 2] | None = None
    allow_unknown_answers: bool = False
