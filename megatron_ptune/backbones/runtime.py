"""Where and how a backbone computes."""

import os
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_ptune.config.schema import Config, MatmulChoice
from megatron_ptune.errors import UserError
from megatron_ptune.formats.architecture import Architecture
from megatron_ptune.kernels.linear import MATRICES, FrozenMatrix, PackedMatrix, onednn_leads, works
from megatron_ptune.parallel.layout import local_ranks
from megatron_ptune.parallel.megatron import TransformerConfig, megatron_config, tensor_parallel
from megatron_ptune.parallel.world import World

_PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_MEMORY_SHARE_TO_PACK = 1 / 16


@dataclass(frozen=True)
class Runtime:
    """`dtype` is that of the matrix products alone."""

    world: World
    dtype: torch.dtype
    matrix: type[FrozenMatrix]

    @cached_property
    def megatron(self) -> TransformerConfig:
        return megatron_config(self.dtype)

    def fan_out(self, states: Tensor) -> Tensor:
        """Hand states to split projections, whose gradients are then summed over TP, once."""
        states, group = states.to(self.dtype), self.world.tensor
        if group.size == 1:
            return states
        return tensor_parallel.copy_to_tensor_model_parallel_region(states, group.handle)


def settle_runtime(
    config: Config, architecture: Architecture, world: World, earlier: Config | None = None
) -> Runtime:
    """Choose the precision and the matrix routine, alike on all ranks, and record the choices.

    Routines round differently, so a run keeps the one of its `earlier` part wherever it can.
    """
    trainer, model, device = config.trainer, config.model, world.device
    dtype = dtype_of(config, device)
    if model.matmul == "auto" and earlier and earlier.trainer.precision == trainer.precision:
        repeatable = works(MATRICES[earlier.model.matmul], device, dtype)
        model.matmul = earlier.model.matmul if repeatable else "auto"
    if model.matmul == "auto":
        # One rank races alone, so that the others do not disturb its timings.
        fastest = _fastest(architecture, world, dtype) if world.is_leader else "auto"
        model.matmul = world.everyone.agree(fastest)
    if not works(MATRICES[model.matmul], device, dtype):
        raise UserError(
            f"model.matmul: {model.matmul} cannot multiply {dtype} on this {device.type}. "
            "Set model.matmul=torch."
        )
    return Runtime(world, dtype, MATRICES[model.matmul])


def dtype_of(config: Config, device: torch.device) -> torch.dtype:
    """Of the products. The choice is recorded in the config."""
    trainer = config.trainer
    if trainer.precision is None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        trainer.precision = "bf16" if has_bf16 else "32"
    return _PRECISIONS[trainer.precision]


def _fastest(architecture: Architecture, world: World, dtype: torch.dtype) -> MatmulChoice:
    if not works(PackedMatrix, world.device, dtype):
        return "torch"
    # In half precision PyTorch's default is oneDNN already, so only packing can gain.
    if dtype == torch.float32 and not onednn_leads(dtype):
        return "torch"
    shares_here = local_ranks() / (world.tensor.size * world.pipeline.size)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    has_room = (
        architecture.parameters * dtype.itemsize * shares_here < _MEMORY_SHARE_TO_PACK * memory
    )
    return "onednn-packed" if has_room else "onednn"
