"""A LoRA from NeMo 2 or Megatron-Bridge, as a task over its unmerged base."""

from pathlib import Path

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.formats.format import ForeignPrompts, plain_settings
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.projections import projections
from megatron_ptune.pretrained.opening import base_of_adapter, low_rank_factors
from megatron_ptune.utils.errors import UserError, first_few


def read_megatron_adapter(path: Path) -> ForeignPrompts:
    """Returns the adapter in a checkpoint's folder, for the base that it names."""
    return ForeignPrompts(
        origin=path,
        settings=plain_settings(0) | {"language_model_path": base_of_adapter(str(path))},
        method="lora (from Megatron)",
        is_for_t5=None,
        prompts=lambda base: [_adapter(path, base)],
        may_chat=True,
    )


def _adapter(path: Path, base: Backbone) -> Prompt:
    factors = low_rank_factors(str(path), base.folder.lasting_name, base.architecture)
    adapter: Prompt = {}
    for projection in projections(base.architecture):
        (part,) = projection.parts
        if own := factors.pop(part.source.keys[0], None):
            adapter |= dict(zip(projection.array_names, own, strict=True))
    if factors:
        raise UserError(
            f"{path} adapts {first_few(list(factors))}, which is in no layer's attention or MLP. "
            "Give it as --backbone, which merges it into its base."
        )
    return adapter
