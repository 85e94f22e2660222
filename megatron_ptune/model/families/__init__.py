"""Model families. Each is one module of this package, which registers itself: see `Family`."""

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.model.families.family import FAMILIES, Family, WeightMap
from megatron_ptune.model.families.generic import GENERIC
from megatron_ptune.model.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained


def describe(pretrained: Pretrained) -> Architecture:
    """Returns a checkpoint's architecture, or refuses by name a setting that is not supported."""
    settings, model_type = Settings(pretrained), pretrained.model_type
    supported = [
        name for name, family in FAMILIES.items() if family.config_name == pretrained.config_name
    ]
    is_transformers_file = pretrained.config_name == GENERIC.config_name
    if is_transformers_file and isinstance(model_type, str) and model_type not in supported:
        return GENERIC.describe(pretrained)
    if model_type is None or model_type not in supported:
        raise settings.unsupported("model_type", model_type, f"Supported: {', '.join(supported)}.")
    settings.require(
        pruned_heads={},
        per_layer_config={},
        attention_chunk_size=None,
        configuration_files=None,
        transformers_weights=None,
    )
    if not FAMILIES[model_type].may_name_code:
        settings.require(auto_map=None)
    architecture = FAMILIES[model_type].describe(pretrained)
    # transformers lets this key overrule any model's masks. No one value suits both of T5's stacks.
    settings.require(is_causal=None if architecture.has_encoder else architecture.generates)
    return architecture


def family_of(architecture: Architecture) -> Family:
    """Returns the family that described an architecture."""
    return GENERIC if architecture.generic else FAMILIES[architecture.family]


def weight_map(architecture: Architecture) -> WeightMap:
    """Returns where each parameter is in a checkpoint. It may name some that this one lacks."""
    return family_of(architecture).weight_map(architecture)


def is_transformers(architecture: Architecture) -> bool:
    """Whether its checkpoints are Hugging Face's."""
    return family_of(architecture).config_name == "config.json"
