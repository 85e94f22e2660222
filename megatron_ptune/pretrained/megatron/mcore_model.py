"""A megatron-core GPT, T5 or BERT, with any LoRA merged into it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.vocabulary import TokenizerSpec
from megatron_ptune.pretrained.megatron.adapters import low_rank_updates
from megatron_ptune.pretrained.megatron.containers import Container, section
from megatron_ptune.pretrained.megatron.distributed_checkpoint import WORDS
from megatron_ptune.pretrained.megatron.mcore_tokenizers import McoreTokenizer
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive
from megatron_ptune.pretrained.nemo.nemo_model import NemoModel
from megatron_ptune.pretrained.protocol import Pretrained, eos_tokens

if TYPE_CHECKING:
    from megatron_ptune.pretrained.megatron.mcore_weights import McoreWeights

Factors = tuple[NDArray[np.float32], NDArray[np.float32]]
"""A LoRA's A and B for one weight."""

_TABLES = {
    "stored_tokens": WORDS,
    "stored_positions": "embedding.position_embeddings.weight",
    "stored_token_types": "embedding.tokentype_embeddings.weight",
}
_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.")


class McoreModel(Pretrained):
    """A megatron-core checkpoint.

    Its `config` also has what only the tensors tell, under keys that start with `stored_`.
    """

    def __init__(self, container: Container, base: Container | None = None) -> None:
        """With a `base`, the container is an adapter's."""
        self.folder: ModelFolder = container.folder
        self.config_name = container.config_name
        self.model_type: str | None = f"mcore-{container.tool}"
        self._tensors = (base or container).checkpoint.tensors
        if not any(key.startswith("decoder.") for key in self._tensors):  # BERT's head is unused
            self._tensors = {k: x for k, x in self._tensors.items() if k != "output_layer.weight"}
        self._updates = {} if base is None else low_rank_updates(container)
        self.config = _model_settings(container) | self._stored_sizes()

        # NeMo 1.x had prompt learning of its own, whose defaults hold for its archives.
        self._nemo = None
        if container.tool == "nemo1" and isinstance(container.folder, NemoArchive):
            self._nemo = NemoModel(container.folder)
        self.saved_layout = self._nemo.saved_layout if self._nemo else Layout()
        self.ends_input_with_sentinel = self._nemo is not None
        self.splits_at_markers = self._nemo.splits_at_markers if self._nemo else False
        is_t5 = bool(self.config["stored_encoder_layers"] and self.config["stored_decoder_layers"])
        self._tokenizers = McoreTokenizer(container, is_t5=is_t5)

    def tokenizer(self, choice: TokenizerConfig) -> TokenizerSpec:
        return self._nemo.tokenizer(choice) if self._nemo else self._tokenizers.read(choice)

    def tokenizer_folder(self) -> ModelFolder:
        if self._nemo:
            return self._nemo.tokenizer_folder()
        return self._tokenizers.hugging_face_folder() or self.folder

    def sentencepiece_file(self) -> Path | None:
        return (self._nemo or self._tokenizers).sentencepiece_file()

    def end_tokens(self) -> frozenset[int]:
        settings = section(self.config, "generation_config")
        return eos_tokens(section(settings, "config_dict") or settings)

    def low_rank_factors(self, architecture: Architecture) -> dict[str, Factors]:
        """Returns the LoRA that `weights` merges, by the keys of the weights that it changes."""
        return {key: (a.numpy(), b.numpy()) for key, a, b in self.weights(architecture).factors()}

    def weights(self, architecture: Architecture) -> "McoreWeights":
        from megatron_ptune.pretrained.megatron.mcore_weights import McoreWeights  # it needs torch

        return McoreWeights(
            self.folder.name,
            self._tensors,
            self._updates,
            architecture,
            rotary_interleaved=bool(self.config.get("rotary_interleaved")),
        )

    def _stored_sizes(self) -> dict[str, int]:
        if WORDS not in self._tensors:
            raise self.folder.error(
                f"has no {WORDS}, so it is no GPT, T5 or BERT of megatron-core's. Name one that is"
            )
        tables = {name: self._tensors.get(key) for name, key in _TABLES.items()}
        sizes = {name: 0 if table is None else table.shape[0] for name, table in tables.items()}
        layers = {found.groups() for found in map(_LAYER.match, self._tensors) if found}
        for stack in ("encoder", "decoder"):
            sizes[f"stored_{stack}_layers"] = sum(name == stack for name, _ in layers)
        return sizes


def _model_settings(container: Container) -> dict[str, Any]:
    if container.tool == "nemo2":
        return section(container.settings, "config")
    if container.tool == "bridge":
        model = section(container.settings, "model")
        return section(model, "transformer") | model
    if container.tool == "megatron-lm":
        return container.settings | {"stored_since_0_19": not container.folder.find("common.pt")}
    return container.settings
