"""Where and how a backbone computes."""

import math
import os
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.schema import Config, MatmulChoice
from megatron_ptune.kernels.flash_attention import flash_works
from megatron_ptune.kernels.linear import MATRICES, FrozenMatrix, PackedMatrix, onednn_leads, works
from megatron_ptune.kernels.transformer_engine import (
    Fp8Matrix,
    TEMatrix,
    check_transformer_engine,
)
from megatron_ptune.parallel.layout import local_ranks
from megatron_ptune.parallel.megatron_core import (
    TransformerConfig,
    megatron_config,
    tensor_parallel,
)
from megatron_ptune.parallel.world import World
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.utils.errors import UserError

_PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_MEMORY_SHARE_TO_PACK = 1 / 16


@dataclass(frozen=True)
class Runtime:
    """`dtype` is that of the matrix products alone."""

    world: World
    dtype: torch.dtype
    matrix: type[FrozenMatrix]
    flash: bool = False
    sequence_parallel: bool = False
    """Sequence parallelism: between products, each TP rank holds its own share of the tokens."""

    @cached_property
    def megatron(self) -> TransformerConfig:
        return megatron_config(self.dtype)

    @property
    def uses_te(self) -> bool:
        return issubclass(self.matrix, TEMatrix)

    def to_tp_region(self, states: Tensor, count: int | None = None) -> Tensor:
        """Hand states to split projections, whose gradients are then summed over TP, once.

        Given the `count` of real tokens, any that only even out the ranks' shares are left out.
        """
        states, group = states.to(self.dtype), self.world.tensor
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(states, group=group.handle)[
                :count
            ]
        if group.size == 1:
            return states
        return tensor_parallel.copy_to_tensor_model_parallel_region(states, group.handle)

    def padded(self, tokens: Tensor) -> Tensor:
        spare = -len(tokens) % self.world.tensor.size if self.sequence_parallel else 0
        return F.pad(tokens, (0, 0, 0, spare)) if spare else tokens

    def share_size(self, count: int) -> int:
        return math.ceil(count / self.world.tensor.size) if self.sequence_parallel else count

    def scatter_sp(self, states: Tensor) -> Tensor:
        if not self.sequence_parallel:
            return states
        group = self.world.tensor.handle
        return tensor_parallel.scatter_to_sequence_parallel_region(self.padded(states), group)

    def gather_sp(self, states: Tensor) -> Tensor:
        """For work that every TP rank then does alike."""
        if not self.sequence_parallel:
            return states
        return tensor_parallel.gather_from_sequence_parallel_region(
            states, tensor_parallel_output_grad=False, group=self.world.tensor.handle
        )


def settle_runtime(
    config: Config, architecture: Architecture, world: World, earlier: Config | None = None
) -> Runtime:
    """Choose the precision and the kernels, alike on all ranks, and record the choices.

    Routines round differently, so a run keeps the one of its `earlier` part wherever it can.
    """
    dtype = dtype_of(config, world.device)
    sequence_parallel = config.model.sequence_parallel and world.tensor.size > 1
    matrix = _matrix(config, architecture, world, earlier)
    return Runtime(world, dtype, matrix, _flashes(config, architecture, world), sequence_parallel)


def _flashes(config: Config, architecture: Architecture, world: World) -> bool:
    wanted, dtype = config.model.use_flash_attention, dtype_of(config, world.device)
    heads = architecture.heads, architecture.key_heads, architecture.head_size
    may_work = wanted is not False and world.device.type == "cuda" and dtype != torch.float32
    flashes = may_work and flash_works(world.device, dtype, heads, architecture.window)
    if wanted and not flashes:
        raise UserError(
            "model.use_flash_attention: it needs half precision, an Ampere GPU or a later one, "
            "and a head size that PyTorch's kernel takes. Leave the setting out."
        )
    return flashes


def _matrix(
    config: Config, architecture: Architecture, world: World, earlier: Config | None
) -> type[FrozenMatrix]:
    trainer, model, device = config.trainer, config.model, world.device
    dtype = dtype_of(config, device)
    if model.matmul == "auto" and earlier and earlier.trainer.precision == trainer.precision:
        repeatable = works(MATRICES[earlier.model.matmul], device, dtype)
        model.matmul = earlier.model.matmul if repeatable else "auto"
    if model.matmul == "auto":
        # One rank races alone, so that the others do not disturb its timings.
        fastest = _fastest(architecture, world, dtype) if world.is_leader else "auto"
        model.matmul = world.everyone.broadcast_object(fastest)
    if not works(MATRICES[model.matmul], device, dtype):
        raise UserError(
            f"model.matmul: {model.matmul} cannot multiply {dtype} on this {device.type}. "
            "Set model.matmul=torch."
        )
    if model.transformer_engine or model.fp8:
        check_transformer_engine(device, fp8=model.fp8)
        return Fp8Matrix if model.fp8 else TEMatrix
    return MATRICES[model.matmul]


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
