"""Filling a stage from a checkpoint. A rank reads only its own slices, one tensor at a time."""

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.architecture import Source
from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.backbones.families import weight_map
from megatron_ptune.backbones.layers import VocabularyTable
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.errors import UserError
from megatron_ptune.formats.weights import WeightFiles
from megatron_ptune.parallel.world import Group


def load_stage(backbone: Backbone, runtime: Runtime) -> Stage:
    architecture, files = backbone.architecture, WeightFiles(backbone.folder)
    with torch.device("meta"):
        stage = Stage(architecture, backbone.stages[runtime.world.pipeline.rank], runtime)
    sources = weight_map(architecture)
    tables: dict[str, nn.Parameter] = {}
    for name, empty in list(stage.named_parameters()):
        owner, _, kind = name.rpartition(".")
        module = stage.get_submodule(owner)
        key = _present_key(files, sources[name][0])
        parameter = tables.get(key)  # a tied head is the embedding's own memory
        if parameter is None:
            weight = torch.zeros_like(empty, device=runtime.world.device)
            split_dim = getattr(module, "split_dims", {}).get(kind)
            padding = module.padding if isinstance(module, VocabularyTable) else 0
            for target, source in zip(weight.chunk(len(sources[name])), sources[name], strict=True):
                values = _read(files, source, target, split_dim, padding, runtime.world.tensor)
                target[: len(values)] = values
            parameter = nn.Parameter(weight, requires_grad=False)
        if isinstance(module, VocabularyTable):
            tables[key] = parameter
        setattr(module, kind, parameter)
    return stage


def _present_key(files: WeightFiles, source: Source) -> str:
    for key in source.keys:
        if key in files:
            return key
    raise UserError(
        f"{files.name} has no tensor {source.keys[0]}, which its config.json calls for. "
        "Name a whole language model, with the config.json that came with it."
    )


def _read(
    files: WeightFiles,
    source: Source,
    target: Tensor,
    split_dim: int | None,
    padding: int,
    group: Group,
) -> Tensor:
    """This rank's slice of a source. It lacks the rows of `target` that are only padding."""
    key = _present_key(files, source)
    shape, starts = list(target.shape), [0] * target.ndim
    if split_dim is not None:
        starts[split_dim] = group.rank * shape[split_dim]
        shape[split_dim] = group.size * shape[split_dim] - padding
    index, parts = source.part
    starts[0] += index * shape[0]
    shape[0] *= parts
    region = [
        slice(min(start, end), min(start + size, end))
        for start, size, end in zip(starts, target.shape, shape, strict=True)
    ]
    if source.transposed:
        shape, region = shape[::-1], region[::-1]
    if files.shape(key) != tuple(shape):
        raise UserError(
            f"{files.name}: {key} has the shape {list(files.shape(key))}, but config.json calls "
            f"for {shape}. Use the config.json that came with the weights."
        )
    values = files.read(key, tuple(region))
    if not values.is_floating_point() or values.element_size() == 1:
        raise UserError(f"{files.name}: {key} is {values.dtype}. Use unquantised weights.")
    return values.T if source.transposed else values
