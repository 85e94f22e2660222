"""A Hugging Face checkpoint, on the hub or in a folder."""

from typing import Any

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.pretrained.tokenizer_files import read_tokenizer
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.layout import Layout
from megatron_ptune.specs.vocabulary import TokenizerSpec
from megatron_ptune.utils.text_files import read_json_object


class HuggingFaceModel:
    config_name = "config.json"
    saved_layout = Layout()
    ends_input_with_sentinel = False
    tokenization_version = 2

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.config = read_json_object(folder.require(self.config_name))
        self.model_type: str | None = self.config.get("model_type")

    def tokenizer(self) -> TokenizerSpec:
        return read_tokenizer(TokenizerConfig(), self.folder)

    def end_tokens(self) -> frozenset[int]:
        ids: list[Any] = []
        for settings in (self.folder.settings("generation_config.json"), self.config):
            listed = settings.get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return frozenset(id_ for id_ in ids if isinstance(id_, int))

    def weights(self, architecture: Architecture) -> Weights:
        from megatron_ptune.pretrained.weight_files import WeightFiles  # it needs torch

        return WeightFiles(self.folder)
