"""Choosing the precision and the kernels, alike on all ranks."""

import os

import torch

from megatron_ptune.backbones.runtime import Runtime, flash_suits
from megatron_ptune.config.schema import Config, MatmulChoice, ModelConfig
from megatron_ptune.kernels.linear import MATRICES, FrozenMatrix, PackedMatrix, onednn_leads, works
from megatron_ptune.kernels.transformer_engine import Fp8Matrix, TEMatrix, check_transformer_engine
from megatron_ptune.parallel.layout import local_ranks
from megatron_ptune.parallel.world import World
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.execution import RecomputeSpec
from megatron_ptune.utils.errors import UserError

_PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


_MEMORY_SHARE_TO_PACK = 1 / 16


def settle_runtime(
    config: Config, architecture: Architecture, world: World, earlier: Config | None = None
) -> Runtime:
    """Choose the precision and the kernels, alike on all ranks, and record the choices.

    Routines round differently, so a run keeps the one of its `earlier` part wherever it can.
    """
    dtype = dtype_of(config, world.device)
    sequence_parallel = config.model.sequence_parallel and world.tensor.size > 1
    matrix = _matrix(config, architecture, world, earlier)
    return Runtime(
        world,
        dtype,
        matrix,
        _flashes(config, architecture, world),
        sequence_parallel,
        RecomputeSpec(
            config.model.activations_checkpoint_granularity,
            config.model.activations_checkpoint_method,
            config.model.activations_checkpoint_num_layers,
        ),
    )


def _flashes(config: Config, architecture: Architecture, world: World) -> bool:
    wanted, dtype = config.model.use_flash_attention, dtype_of(config, world.device)
    may_work = wanted is not False and world.device.type == "cuda" and dtype != torch.float32
    flashes = may_work and flash_suits(architecture, world.device, dtype)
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


def settle_graphs(model: ModelConfig, runtime: Runtime, *, has_speech: bool) -> bool:
    layout = runtime.world.layout
    obstacles = {
        "on a CPU": runtime.world.device.type != "cuda",
        "with tensor or pipeline parallelism": layout.tensor * layout.pipeline > 1,
        "with recomputed activations": model.activations_checkpoint_granularity is not None,
        "with Transformer Engine": runtime.uses_te,
        "with speech": has_speech,
    }
    obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
    if model.cuda_graphs and obstacle:
        raise UserError(f"model.cuda_graphs cannot be used {obstacle}. Leave the setting out.")
    if model.cuda_graphs is None:  # a graph's attention is padded, so asking for flash rules it out
        return not (obstacle or model.use_flash_attention)
    return model.cuda_graphs
