"""Filling a stage from a checkpoint. A rank reads only its own slices, one tensor at a time."""

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.families import weight_map
from megatron_ptune.backbones.families.family import TensorSource
from megatron_ptune.backbones.fingerprint import Fingerprint
from megatron_ptune.backbones.layers import FrozenLinear, Norm
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.kernels.cpu_memory import reuse_freed_memory
from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.transformer_engine import te_norm
from megatron_ptune.parallel.world import Group
from megatron_ptune.pretrained.protocol import Pretrained, Region, Weights
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.utils.errors import UserError


def load_stage(
    pretrained: Pretrained, architecture: Architecture, layers: range, runtime: Runtime
) -> tuple[Stage, str]:
    """This rank's stage, and the fingerprint of the whole backbone."""
    world = runtime.world
    with torch.device("meta"):
        stage = Stage(architecture, layers, runtime)
    stage.requires_grad_(False)
    reader = _Reader(pretrained.weights(architecture), world.tensor)
    sources_of = weight_map(architecture)
    # The loss takes the head's gradient itself, and FP8 is too coarse for logits.
    head_matrix = FrozenMatrix if runtime.uses_te else runtime.matrix
    for name, parameter in list(stage.named_parameters()):
        owner, _, kind = name.rpartition(".")
        module, sources = stage.get_submodule(owner), sources_of[name]
        if module is stage.head and stage.embedding is not None:
            (head,), (embedding,) = sources, sources_of["embedding.weight"]
            if reader.key(head) == reader.key(embedding):  # tied, and loaded already
                stage.head_matrix = head_matrix(stage.embedding.weight)
                reader.fingerprint.add_copy(head.keys[0], of=embedding.keys[0])
                continue
        weight = torch.zeros_like(parameter, device=world.device)
        split_dim = getattr(module, "split_dims", {}).get(kind)
        padding = getattr(module, "padding", 0)
        for target, source in zip(weight.chunk(len(sources)), sources, strict=True):
            reader.fill(target, source, split_dim, padding)
        if module is stage.head:
            stage.head_matrix = head_matrix(weight)
        elif isinstance(module, FrozenLinear) and kind == "weight":
            module.matrix = runtime.matrix(weight)
        else:
            setattr(module, kind, nn.Parameter(weight, requires_grad=False))
    if runtime.uses_te:
        _fuse_norms(stage)
    if world.device.type == "cpu":
        reuse_freed_memory()
    return stage, reader.fingerprint.combined(world.everyone)


def _fuse_norms(stage: Stage) -> None:
    for module in stage.modules():
        if isinstance(module, Norm):
            module.fused = te_norm(module.weight, module.bias, module.epsilon)


class _Reader:
    def __init__(self, weights: Weights, group: Group) -> None:
        self._weights, self._group = weights, group
        self.fingerprint = Fingerprint()

    def key(self, source: TensorSource) -> str:
        return source.key_in(self._weights)

    def fill(
        self, target: Tensor, source: TensorSource, split_dim: int | None, padding: int
    ) -> None:
        """Copy this rank's slice of a source. `padding` rows of the whole are not in the file."""
        weights, key = self._weights, self.key(source)
        shape, region = self._locate(target.shape, source, split_dim, padding)
        if weights.shape(key) != tuple(shape):
            raise UserError(
                f"{weights.name}: {key} has the shape {list(weights.shape(key))}, but its config "
                f"calls for {shape}. Use the config that came with the weights."
            )
        values = weights.read(key, region)
        if not values.is_floating_point() or values.element_size() == 1:
            raise UserError(f"{weights.name}: {key} is {values.dtype}. Use unquantised weights.")
        self.fingerprint.add(source.keys[0], region, values)
        if source.transposed:
            values = values.T
        target[: len(values)] = values

    def _locate(
        self, slice_shape: torch.Size, source: TensorSource, split_dim: int | None, padding: int
    ) -> tuple[list[int], Region]:
        """The shape that the checkpoint's tensor must have, and this rank's region of it."""
        shape, starts = list(slice_shape), [0] * len(slice_shape)
        if split_dim is not None:
            starts[split_dim] = self._group.rank * shape[split_dim]
            shape[split_dim] = self._group.size * shape[split_dim] - padding
        index, parts = source.part
        starts[0] += index * shape[0]
        shape[0] *= parts
        region = tuple(
            slice(min(start, end), min(start + size, end))
            for start, size, end in zip(starts, slice_shape, shape, strict=True)
        )
        if source.transposed:
            return shape[::-1], region[::-1]
        return shape, region
