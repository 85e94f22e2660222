"""A Hugging Face checkpoint, on the hub or in a folder."""

from contextlib import suppress
from typing import Any

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.pretrained.tokenizer_files import read_tokenizer
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.layout import Layout
from megatron_ptune.specs.vocabulary import TokenizerSpec
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

_GENERATION = "generation_config.json"
# What steers transformers' `generate`, each with its value that does nothing. Settings such as
# `temperature` and `length_penalty` act only through one of these.
_DECODING_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "watermarking_config": None,
}


class HuggingFaceModel:
    config_name = "config.json"
    saved_layout = Layout()
    ends_input_with_sentinel = False
    tokenization_version = 2

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        folder.find(self.config_name)  # a wrong name fails here, and a hub's revision is fixed
        if _has_adapter(folder):
            raise folder.error(
                "has an adapter_config.json, and the adapter would not be applied. Give a prompt "
                "adapter to `ptune import`, and name its base model here. Merge any other into "
                "the weights with PEFT's merge_and_unload, and save them to a new folder"
            )
        self.config = read_json_object(folder.require(self.config_name))
        self.model_type: str | None = self.config.get("model_type")

    def tokenizer(self) -> TokenizerSpec:
        return read_tokenizer(TokenizerConfig(), self.folder)

    def end_tokens(self) -> frozenset[int]:
        ids: list[Any] = []
        for settings in (self.folder.settings(_GENERATION), self.config):
            listed = settings.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return frozenset(id_ for id_ in ids if isinstance(id_, int))

    def decoding_settings(self) -> list[str]:
        settings = self.folder.settings(_GENERATION) or self.config
        return [
            f"{key}={settings[key]}"
            for key, default in _DECODING_DEFAULTS.items()
            if settings.get(key) not in (None, default)
        ]

    def weights(self, architecture: Architecture) -> Weights:
        from megatron_ptune.pretrained.weight_files import WeightFiles  # it needs torch

        return WeightFiles(self.folder)


def _has_adapter(folder: ModelFolder) -> bool:
    with suppress(UserError):  # a cached model must load when the hub cannot be asked
        return folder.find("adapter_config.json") is not None
    return False
