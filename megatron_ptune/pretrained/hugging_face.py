"""A Hugging Face checkpoint, on the hub or in a folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.vocabulary import TokenizerSpec
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.protocol import Pretrained, Weights, eos_tokens
from megatron_ptune.pretrained.quantization_config import quantization_of
from megatron_ptune.pretrained.renamed_weights import RenamedWeights
from megatron_ptune.pretrained.stacked_experts import StackedExperts
from megatron_ptune.pretrained.text_model import text_config, text_weights
from megatron_ptune.pretrained.tokenizers.files import read_tokenizer
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

_GENERATION = "generation_config.json"
# What steers transformers' `generate`, each with its value that does nothing. Settings such as
# `temperature` and `length_penalty` act only through one of these.
_STRATEGY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "penalty_alpha": 0,
    "repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
}
_TOKEN_RULES: dict[str, Any] = {
    "sequence_bias": [],
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}
_UNSUPPORTED: dict[str, Any] = {
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


class HuggingFaceModel(Pretrained):
    """A Hugging Face checkpoint."""

    config_name = "config.json"
    saved_layout = Layout()
    ends_input_with_sentinel = False
    splits_at_markers = False

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        folder.find(self.config_name)  # a wrong name fails here, and a hub's revision is fixed
        if _has_adapter(folder):
            raise folder.error(
                "has an adapter_config.json, and the adapter would not be applied. Give a prompt "
                "or a LoRA to `ptune import`, and name its base model here. Merge any other into "
                "the weights with PEFT's merge_and_unload, and save them to a new folder"
            )
        whole = read_json_object(folder.require(self.config_name))
        self._text_config = text_config(whole)
        self.config = self._text_config or whole
        self._quantization = quantization_of(self.config, folder)
        self.model_type: str | None = self.config.get("model_type")

    def tokenizer(self, choice: TokenizerConfig) -> TokenizerSpec:
        return read_tokenizer(choice, self.folder)

    def tokenizer_folder(self) -> ModelFolder:
        return self.folder

    def sentencepiece_file(self) -> Path | None:
        return self.folder.find("spiece.model") or self.folder.find("tokenizer.model")

    def end_tokens(self) -> frozenset[int]:
        return eos_tokens(self.folder.settings(_GENERATION)) | eos_tokens(self.config)

    def decoding_strategy(self) -> dict[str, Any]:
        return self._decoding_settings(_STRATEGY)

    def token_rules(self) -> dict[str, Any]:
        if unsupported := ", ".join(self._decoding_settings(_UNSUPPORTED)):
            raise self.folder.error(
                f"its {_GENERATION} sets {unsupported}, which is not supported. To generate "
                "without that, take it out in a copy of the folder"
            )
        return self._decoding_settings(_TOKEN_RULES)

    def weights(self, architecture: Architecture) -> Weights:
        files, experts, generic = self.text_weights(), architecture.experts, architecture.generic
        if generic is not None:
            from megatron_ptune.pretrained.transformers_model import stored_keys  # it needs torch

            files = RenamedWeights(files, stored_keys(generic.settings, files))
        if experts is None:
            return files
        return StackedExperts(files, experts.count, generic.experts if generic else None)

    def text_weights(self) -> Weights:
        """Returns its text model's tensors, named and stacked as they were published."""
        from megatron_ptune.pretrained.dequantized import dequantized  # these need torch
        from megatron_ptune.pretrained.weight_files import WeightFiles

        files: Weights = WeightFiles(self.folder)
        if self._quantization is not None:
            files = dequantized(files, self._quantization, transposes=self.model_type == "gpt2")
        # transformers keeps a multimodal model's names when it saves the text model alone.
        is_nested = any(key.startswith("model.language_model.") for key in files)
        return text_weights(files) if self._text_config or is_nested else files

    def _decoding_settings(self, defaults: dict[str, Any]) -> dict[str, Any]:
        settings = self.folder.settings(_GENERATION) or self.config
        return {x: settings[x] for x in defaults if settings.get(x) not in (None, defaults[x])}


def _has_adapter(folder: ModelFolder) -> bool:
    with suppress(UserError):  # a cached model must load when the hub cannot be asked
        return folder.find("adapter_config.json") is not None
    return False
