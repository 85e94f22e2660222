"""A family is two functions: `describe` reads its config.json, `weight_map` names its tensors."""

from typing import TYPE_CHECKING

from megatron_ptune.backbones.families import bert, gpt2, llama, megatron, t5
from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive
from megatron_ptune.specs.architecture import Architecture, WeightMap
from megatron_ptune.utils.text_files import read_json_object

if TYPE_CHECKING:
    from megatron_ptune.pretrained.weight_files import Weights

_FAMILIES = {
    "bert": bert,
    "roberta": bert,
    "xlm-roberta": bert,
    "gpt2": gpt2,
    "llama": llama,
    "mistral": llama,
    "qwen2": llama,
    "qwen3": llama,
    "t5": t5,
}


def describe(folder: ModelFolder) -> Architecture:
    if isinstance(folder, NemoArchive):
        return megatron.describe(folder)
    settings = Settings(folder.name, read_json_object(folder.require("config.json")))
    family = settings.get("model_type")
    if family not in _FAMILIES:
        raise settings.unsupported("model_type", family, f"Supported: {', '.join(_FAMILIES)}.")
    settings.require(quantization_config=None, auto_map=None, pruned_heads={})
    return _FAMILIES[family].describe(settings)


def weight_map(architecture: Architecture) -> WeightMap:
    """It may name parameters, such as biases, that this architecture does not have."""
    return _FAMILIES.get(architecture.family, megatron).weight_map(architecture)


def open_weights(folder: ModelFolder, architecture: Architecture) -> "Weights":
    """Imported here, because describing a backbone must not wait for torch."""
    from megatron_ptune.pretrained.nemo.nemo_weights import NemoWeights
    from megatron_ptune.pretrained.weight_files import WeightFiles

    return (
        NemoWeights(folder, architecture)
        if isinstance(folder, NemoArchive)
        else WeightFiles(folder)
    )
