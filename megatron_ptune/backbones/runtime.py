"""Where and how a backbone computes."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_ptune.config.schema import Config
from megatron_ptune.errors import UserError
from megatron_ptune.kernels.linear import MATMULS, Matmul, fastest_matmul, onednn_works
from megatron_ptune.parallel.megatron import TransformerConfig, megatron_config, tensor_parallel
from megatron_ptune.parallel.world import World

_PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    """`dtype` is that of the matrix products alone."""

    world: World
    dtype: torch.dtype
    matmul: Matmul

    @cached_property
    def megatron(self) -> TransformerConfig:
        return megatron_config(self.dtype)

    def fan_out(self, states: Tensor) -> Tensor:
        """Hand states to split projections, whose gradients are then summed over TP, once."""
        states = states.to(self.dtype)
        if self.world.tensor.size == 1:
            return states
        return tensor_parallel.copy_to_tensor_model_parallel_region(
            states, self.world.tensor.handle
        )


def settle_runtime(config: Config, world: World, earlier: Config | None = None) -> Runtime:
    """Choose the precision and the matrix routine, alike on all ranks, and record the choices.

    Routines round differently, so a run keeps the one of its `earlier` part wherever it can.
    """
    trainer, model = config.trainer, config.model
    if trainer.precision is None:
        has_bf16 = world.device.type == "cuda" and torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        trainer.precision = "bf16" if has_bf16 else "32"
    dtype = _PRECISIONS[trainer.precision]
    if model.matmul == "auto" and earlier and earlier.trainer.precision == trainer.precision:
        repeatable = earlier.model.matmul == "torch" or onednn_works(world.device, dtype)
        model.matmul = earlier.model.matmul if repeatable else "auto"
    if model.matmul == "auto":
        # One rank races alone, so that the others do not disturb its timings.
        fastest = fastest_matmul(world.device, dtype) if world.is_leader else "auto"
        model.matmul = world.everyone.agree(fastest)
    if model.matmul == "onednn" and not onednn_works(world.device, dtype):
        raise UserError(
            f"model.matmul: oneDNN cannot multiply {dtype} on this {world.device.type}. "
            "Set model.matmul=torch."
        )
    return Runtime(world, dtype, MATMULS[model.matmul])
