"""A legacy Megatron GPT or T5 in a `.nemo` file."""

from functools import cached_property
from typing import Any

from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import CONFIG, NemoArchive
from megatron_ptune.pretrained.nemo.nemo_tokenizer import is_t5, nemo_tokenizer
from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.vocabulary import TokenizerSpec


class NemoModel:
    config_name = CONFIG
    model_type: str | None = "megatron"
    ends_input_with_sentinel = True
    tokenization_version = 1

    def __init__(self, archive: NemoArchive) -> None:
        self._archive = archive
        self.folder: ModelFolder = archive
        # No one key of NeMo's tells a T5 from a GPT.
        self.config = archive.config | {"is_encoder_decoder": is_t5(archive.config)}
        self.saved_layout = archive.layout

    def tokenizer(self) -> TokenizerSpec:
        return self._tokenizer

    def end_tokens(self) -> frozenset[int]:
        return frozenset()

    def decoding_strategy(self) -> dict[str, Any]:
        return {}

    def token_rules(self) -> dict[str, Any]:
        return {}

    def weights(self, architecture: Architecture) -> Weights:
        from megatron_ptune.pretrained.nemo.nemo_weights import NemoWeights  # it needs torch

        return NemoWeights(self._archive, architecture)

    @cached_property
    def _tokenizer(self) -> TokenizerSpec:
        return nemo_tokenizer(self._archive)
