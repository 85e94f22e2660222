"""Filling a stage from a checkpoint. A rank reads only its own slices."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import nn

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.kernels.cpu_memory import return_freed_memory, reuse_freed_memory
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.transformer_engine import te_norm
from megatron_ptune.model.families import family_of, weight_map
from megatron_ptune.model.families.family import Family, TensorSource, WeightMap
from megatron_ptune.model.layers.blocks import SelfAttention
from megatron_ptune.model.layers.tensor_parallel import (
    ExpertLinear,
    FrozenLinear,
    Norm,
    VocabularyTable,
)
from megatron_ptune.model.loading.matrices import fuse_products, load_matrix
from megatron_ptune.model.loading.weight_reader import WeightReader
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.model.stage import Stage
from megatron_ptune.pretrained.protocol import Pretrained, Weights
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def load_stage(
    pretrained: Pretrained, architecture: Architecture, layers: range, runtime: Runtime
) -> tuple[Stage, str]:
    """Returns this rank's stage, and the fingerprint of the whole backbone."""
    world = runtime.world
    if not pretrained.config.get("quantization_config"):
        runtime = replace(runtime, keeps_published=False)
    if architecture.generic is not None:
        from megatron_ptune.model.loading.proof import prove  # transformers is slow to import

        prove(pretrained.folder.name, architecture, layers, world)
    stage = _empty_stage(architecture, layers, runtime)
    stage.folder = pretrained.folder
    weights, _, sources_of = open_weights(pretrained, architecture, runtime)
    is_quantized = runtime.weight_format.quantization or runtime.keeps_published
    if is_quantized and world.device.type == "cpu":
        return_freed_memory()
    reader = WeightReader(weights, world.device)
    for name in dict(stage.named_parameters()):
        owner, _, kind = name.rpartition(".")
        module = stage.get_submodule(owner)
        if isinstance(module, FrozenLinear | ExpertLinear) and kind == "weight":
            load_matrix(module, sources_of[name], reader, runtime)
            continue
        if module is stage.head:
            _hold_head(stage, reader, *sources_of[name])
            continue
        if isinstance(module, VocabularyTable):
            weight = reader.table(module, *sources_of[name])
        else:
            weight = reader.parameter(module, kind, sources_of[name])
        if isinstance(module, Norm) and module.zero_centered and kind == "weight":
            weight += 1
        setattr(module, kind, nn.Parameter(weight, requires_grad=False))
    for module in stage.modules():
        if isinstance(module, SelfAttention) and module.spec.centers_keys:
            module.center_keys()
    if is_quantized or runtime.weight_format.fp8:
        fuse_products(stage)
    if runtime.uses_te:
        _use_te_norms(stage)
    if world.device.type == "cpu":
        reuse_freed_memory()
    return stage, reader.fingerprint.combined(world.everyone)


def open_weights(
    pretrained: Pretrained, architecture: Architecture, runtime: Runtime
) -> tuple[Weights, Stage, WeightMap]:
    """Returns the checkpoint, a whole stage on the meta device, and its weights' sources."""
    whole = _empty_stage(architecture, range(architecture.num_layers), runtime)
    weights, sources_of = pretrained.weights(architecture), weight_map(architecture)
    sources_of = {name: sources_of[name] for name, _ in whole.named_parameters()}
    used = [source for sources in sources_of.values() for source in sources]
    _check_unused_tensors(weights, used, family_of(architecture))
    return weights, whole, sources_of


def _empty_stage(architecture: Architecture, layers: range, runtime: Runtime) -> Stage:
    kind = Stage
    if architecture.generic is not None:
        from megatron_ptune.model.generic_stage import GenericStage  # it imports transformers

        kind = GenericStage
    with torch.device("meta"):
        return kind(architecture, layers, runtime).requires_grad_(False)


def _hold_head(stage: Stage, reader: WeightReader, source: TensorSource) -> None:
    runtime, architecture = stage.runtime, stage.architecture
    assert stage.head is not None
    if architecture.centers_head and runtime.dtype != torch.float32:
        weight, stage.head_mean = reader.centered_table(stage.head, source, runtime.world.tensor)
    else:
        weight = reader.table(stage.head, source)
    # The loss takes the head's gradient itself. FP8 would be too coarse for logits.
    stage.head_matrix = FrozenMatrix(weight) if runtime.uses_te else runtime.matrix(weight)


def _use_te_norms(stage: Stage) -> None:
    for module in stage.modules():
        if isinstance(module, Norm):
            module.te_norm = te_norm(*module.weights)


def _check_unused_tensors(weights: Weights, used: Sequence[TensorSource], family: Family) -> None:
    """Refuses unused tensors in the backbone's modules, and names others, such as a head's."""
    known = {key for source in used for key in source.candidates}
    modules = {_outermost(key) for key in known}
    inside, outside = [], []
    for key in sorted(set(weights) - known):
        if any(fnmatchcase(key, pattern) for pattern in family.leftovers):
            continue
        if family.may_hold_heads and _outermost(key) not in modules:
            outside.append(key)
        elif not _is_zero_bias(weights, key):
            inside.append(key)
    if inside:
        raise UserError(
            f"{weights.name} holds {first_few(inside)}, which its config has no place for. Use "
            "the config that came with the weights, or save the model again without them."
        )
    if outside:
        logger.warning(f"{weights.name}: not part of the backbone, so unused: {first_few(outside)}")


def _outermost(key: str) -> str:
    return key.partition(".")[0]


def _is_zero_bias(weights: Weights, key: str) -> bool:
    if not key.endswith(".bias") or key not in weights:
        return False
    return not weights.read(key, (slice(None),)).any()
