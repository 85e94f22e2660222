"""A family is two functions: `describe` reads its config.json, `weight_map` names its tensors."""

from megatron_ptune.backbones.families import bert, gpt2, llama, megatron, t5
from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.specs.architecture import Architecture, WeightMap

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


def describe(pretrained: Pretrained) -> Architecture:
    if pretrained.model_type == "nemo-megatron":
        return megatron.describe(pretrained)
    settings = Settings(pretrained.folder.name, pretrained.config)
    family = settings.get("model_type")
    if family not in _FAMILIES:
        raise settings.unsupported("model_type", family, f"Supported: {', '.join(_FAMILIES)}.")
    settings.require(quantization_config=None, auto_map=None, pruned_heads={})
    return _FAMILIES[family].describe(settings)


def weight_map(architecture: Architecture) -> WeightMap:
    """It may name parameters, such as biases, that this architecture does not have."""
    return _FAMILIES.get(architecture.family, megatron).weight_map(architecture)
