"""The tensors of a backbone of the generic family, named and stacked as they were published."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from megatron_ptune.formats.converters.hf.safetensors_stream import LazyTensor
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.families import weight_map
from megatron_ptune.pretrained.hugging_face import HuggingFaceModel
from megatron_ptune.pretrained.transformers_model import stored_keys


def as_published(tensors: dict[str, LazyTensor], backbone: Backbone) -> dict[str, LazyTensor]:
    """Returns the tensors, which have the names of the family's weight map, as published."""
    generic, pretrained = backbone.architecture.generic, backbone.pretrained
    assert generic is not None
    assert isinstance(pretrained, HuggingFaceModel)
    stored, tensors = pretrained.text_weights(), dict(tensors)
    keys, sources = stored_keys(generic.settings, stored), weight_map(backbone.architecture)
    form = generic.experts
    for path in form.paths if form else ():
        assert form is not None
        for linear, projection in (("up", form.first), ("down", "down_proj")):
            # MXFP4's experts are read one by one, but transformers has such a model's stacked.
            if f"{path}.{projection}" in keys or form.is_transposed:
                parts = [tensors.pop(x.keys[0]) for x in sources[f"model.{path}.{linear}.weight"]]
                count = len(parts) // (len(form.parts) if linear == "up" else 1)
                tensors[f"{path}.{projection}"] = _stacked(parts, count, form.is_transposed)
    for name, tensor in tensors.items():
        if tensor.shape == (1,) and not stored.shape(keys[name]):
            tensors[name] = LazyTensor((), tensor.dtype, tensor.blocks)
    return {keys.get(name, name): tensor for name, tensor in tensors.items()}


def _stacked(parts: list[LazyTensor], experts: int, is_transposed: bool) -> LazyTensor:
    each = len(parts) // experts
    shape = each * parts[0].shape[0], parts[0].shape[1]

    def by_expert() -> Iterator[Tensor]:
        for start in range(0, len(parts), each):
            rows = torch.cat([*chain.from_iterable(x.blocks for x in parts[start : start + each])])
            yield rows.T if is_transposed else rows

    return LazyTensor((experts, *shape[:: -1 if is_transposed else 1]), parts[0].dtype, by_expert())
