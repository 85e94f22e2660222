"""Filling a stage from a checkpoint. A rank reads only its own slices, one tensor at a time."""

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.families import weight_map
from megatron_ptune.backbones.fingerprint import Fingerprint
from megatron_ptune.backbones.layers import FrozenLinear, Norm
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.kernels.cpu_memory import reuse_freed_memory
from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.transformer_engine import te_norm
from megatron_ptune.parallel.world import Group
from megatron_ptune.pretrained.protocol import Pretrained, Weights
from megatron_ptune.specs.architecture import Architecture, Source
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
    for name, empty in list(stage.named_parameters()):
        owner, _, kind = name.rpartition(".")
        module, sources = stage.get_submodule(owner), sources_of[name]
        if module is stage.head and stage.embedding is not None:
            (head,), (embedding,) = sources, sources_of["embedding.weight"]
            if reader.key(head) == reader.key(embedding):
                stage.head_matrix = head_matrix(stage.embedding.weight)
                reader.fingerprint.add_copy(head.keys[0], of=embedding.keys[0])
                continue
        weight = torch.zeros_like(empty, device=world.device)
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
    for norm in stage.modules() if runtime.uses_te else ():
        if isinstance(norm, Norm):
            norm.fused = te_norm(norm.weight, norm.bias, norm.epsilon)
    if world.device.type == "cpu":
        reuse_freed_memory()
    return stage, reader.fingerprint.combined(world.everyone)


class _Reader:
    def __init__(self, files: Weights, group: Group) -> None:
        self._files, self._group = files, group
        self.fingerprint = Fingerprint()

    def key(self, source: Source) -> str:
        return source.key_in(self._files)

    def fill(self, target: Tensor, source: Source, split_dim: int | None, padding: int) -> None:
        """Copy this rank's slice of a source. `padding` rows of the whole are not in the file."""
        files, key = self._files, self.key(source)
        shape, starts = list(target.shape), [0] * target.ndim
        if split_dim is not None:
            starts[split_dim] = self._group.rank * shape[split_dim]
            shape[split_dim] = self._group.size * shape[split_dim] - padding
        index, parts = source.part
        starts[0] += index * shape[0]
        shape[0] *= parts
        region = tuple(
            slice(min(start, end), min(start + size, end))
            for start, size, end in zip(starts, target.shape, shape, strict=True)
        )
        if source.transposed:
            shape, region = shape[::-1], region[::-1]
        if files.shape(key) != tuple(shape):
            raise UserError(
                f"{files.name}: {key} has the shape {list(files.shape(key))}, but its config "
                f"calls for {shape}. Use the config that came with the weights."
            )
        values = files.read(key, region)
        if not values.is_floating_point() or values.element_size() == 1:
            raise UserError(f"{files.name}: {key} is {values.dtype}. Use unquantised weights.")
        self.fingerprint.add(source.keys[0], region, values)
        values = values.T if source.transposed else values
        target[: len(values)] = values
