"""Choosing a run's precision and kernels. All ranks use those that pass a trial on each."""

import math
import os
from collections.abc import Iterable
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch

from megatron_ptune.config.model_section import MatmulName
from megatron_ptune.config.specs.architecture import Architecture, RelativePositions
from megatron_ptune.config.specs.execution import KernelChoice, KernelRequest
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.config.trainer_section import Precision
from megatron_ptune.kernels.attention.flash import TorchFlashAttention
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, GpuKernel, GpuKernels
from megatron_ptune.kernels.attention.trial import AttentionTrial
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.layer_kernels import PLAIN, LayerKernels
from megatron_ptune.kernels.linear.fp8 import check_fp8
from megatron_ptune.kernels.linear.frozen import (
    MATRICES,
    FrozenMatrix,
    PackedMatrix,
    onednn_is_faster,
    works,
)
from megatron_ptune.kernels.linear.integer import has_integer_products
from megatron_ptune.kernels.recurrence.delta_rule import DeltaRules
from megatron_ptune.kernels.recurrence.delta_trial import DeltaTrial
from megatron_ptune.kernels.recurrence.linear_attention import (
    LIBRARY,
    LinearAttention,
    is_installed,
)
from megatron_ptune.kernels.transformer_engine import TEMatrix, check_transformer_engine
from megatron_ptune.kernels.trial import KernelTrial
from megatron_ptune.model.fallback import succeeds_on_all_ranks
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.environment import cpu_has_bf16, host_memory, local_ranks
from megatron_ptune.parallel.group import Group
from megatron_ptune.parallel.world import World
from megatron_ptune.utils.errors import UserError

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_MEMORY_SHARE_TO_PACK = 1 / 16
# There packing is half of the time to load, gains a batch 5%, and costs one answer 20%.
_WIDTH_THAT_AVX2_LEAVES_UNPACKED = 2048


def choose_for_training(
    request: KernelRequest, architecture: Architecture, world: World, earlier: KernelChoice | None
) -> KernelChoice:
    """Returns the precision and the matmul routine of a training run.

    They round differently, so a resumed run keeps its `earlier` ones wherever it can.
    """
    precision = _precision(request, world.device)
    if request.precision is None and world.device.type == "cpu":
        has_bf16 = all(world.everyone.all_gather_object(cpu_has_bf16()))
        if has_bf16 and (earlier is None or earlier.precision != "32"):
            precision = "bf16"
    dtype = _DTYPES[precision]
    if request.matmul != "auto":
        return KernelChoice(precision, request.matmul)
    is_alike = earlier is not None and earlier.precision == precision
    if earlier and is_alike and works(MATRICES[earlier.matmul], world.device, dtype):
        return earlier
    # One rank measures alone, so that the others do not disturb its timings.
    fastest = _fastest_matmul(request, architecture, world, dtype) if world.is_leader else "torch"
    return KernelChoice(precision, world.everyone.broadcast_object(fastest))


def choose_for_inference(
    request: KernelRequest, architecture: Architecture, device: torch.device
) -> KernelChoice:
    """Returns the precision and the matmul routine for inference.

    Decoding's matmuls have few tokens, where packed weights win and need no second copy.
    """
    precision = _precision(request, device)
    if request.matmul != "auto":
        return KernelChoice(precision, request.matmul)
    if not works(PackedMatrix, device, _DTYPES[precision]):
        return KernelChoice(precision, "torch")
    is_wide = architecture.hidden_size >= _WIDTH_THAT_AVX2_LEAVES_UNPACKED
    if is_wide and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return KernelChoice(precision, "onednn")
    return KernelChoice(precision, "onednn-packed")


def build_runtime(
    request: KernelRequest,
    choice: KernelChoice,
    architecture: Architecture,
    world: World,
    *,
    trains: bool = False,
) -> Runtime:
    """Checks the request, tries the kernels, and returns the runtime. All ranks call it."""
    dtype = _DTYPES[choice.precision]
    _check_weight_format(request.weight_format, world.device, dtype)
    return Runtime(
        world=world,
        dtype=dtype,
        matrix=_matrix_class(request, choice, world.device),
        kernels=_choose_layer_kernels(request.fused_kernels, architecture, world, dtype),
        attention=_choose_attention(request.flash_attention, architecture, world, dtype),
        sequence_parallel=request.sequence_parallel and world.tensor.size > 1,
        recompute=request.recompute,
        weight_format=request.weight_format,
        keeps_published=request.keeps_published,
        delta_rules=choose_delta_rules(
            request.fused_kernels, architecture, world, dtype, trains=trains
        ),
    )


def _choose_attention(
    wanted: bool | None, architecture: Architecture, world: World, dtype: torch.dtype
) -> GpuKernels:
    """The attention kernels that pass their trial: PyTorch's, and then ours for what it leaves."""
    key, local = "use_flash_attention", architecture.per_rank(world.tensor.size)
    if not _is_on(key, wanted, world):
        return []
    specs = [*local.attentions.values(), *(layer.cross_attention for layer in local.layers)]
    scales = {AttentionPattern.of(spec, dtype): spec.scale for spec in specs if spec is not None}
    positions = architecture.positions
    max_distance = positions.max_distance if isinstance(positions, RelativePositions) else 0

    def try_on(kernel: type[GpuKernel], patterns: Iterable[AttentionPattern]) -> None:
        for pattern in patterns:
            AttentionTrial(pattern, scales[pattern], max_distance, world.device).run(kernel)

    kernels: list[type[GpuKernel]] = []
    supported = list(filter(TorchFlashAttention.supports, scales))
    runs_here = TorchFlashAttention.runs_on(world.device)
    if supported and all(world.everyone.all_gather_object(runs_here)):
        attempt = partial(try_on, TorchFlashAttention, supported)
        if succeeds_on_all_ranks(world.everyone, key, attempt, TorchFlashAttention.name):
            kernels.append(TorchFlashAttention)

    def try_ours() -> None:
        try_on(fused_module().TritonAttention, scales)

    if succeeds_on_all_ranks(
        world.everyone, key, try_ours, "Triton attention" if kernels else None
    ):
        kernels.append(fused_module().TritonAttention)
    return kernels


def _choose_layer_kernels(
    wanted: bool | None, architecture: Architecture, world: World, dtype: torch.dtype
) -> LayerKernels:
    """The fused kernels for layers, loss and sampling if they pass their trial, else PyTorch's."""

    def try_layers() -> None:
        trial = KernelTrial(world.device, dtype)
        own_layers = () if architecture.generic else architecture.per_rank(world.tensor.size).layers
        for spec in dict.fromkeys(own_layers):
            trial.layer(fused_module().FUSED, spec, architecture.hidden_size)
        # Alone, since a rank that has failed would leave the others in a collective.
        width = math.ceil(architecture.vocab_size / world.tensor.size)
        trial.loss(fused_module().FUSED, LogitShard(width, width, Group.alone()))
        if architecture.generates:
            trial.sampling(fused_module().FUSED, architecture.vocab_size)

    key = "fused_kernels"
    passes = _is_on(key, wanted, world) and succeeds_on_all_ranks(world.everyone, key, try_layers)
    return fused_module().FUSED if passes else PLAIN


def choose_delta_rules(
    wanted: bool | None,
    architecture: Architecture,
    world: World,
    dtype: torch.dtype,
    *,
    trains: bool,
) -> DeltaRules:
    """Gated DeltaNet's routines: flash-linear-attention's, where they pass their trial.

    Some releases refuse a backward pass on some GPUs, so that has a trial of its own.
    """
    specs = dict.fromkeys(architecture.per_rank(world.tensor.size).recurrences.values())
    if wanted is False or world.device.type != "cuda" or not specs:
        return DeltaRules()
    # If only some ranks have it, the others fail the check, and the user is told.
    if not any(world.everyone.all_gather_object(is_installed())):
        return DeltaRules()
    library = cache(partial(LinearAttention, dtype))  # its import may fail too

    def try_forward() -> None:
        for spec in specs:
            DeltaTrial(spec, world.device).forward(library())

    def try_backward() -> None:
        for spec in specs:
            DeltaTrial(spec, world.device).backward(library())

    passes = partial(succeeds_on_all_ranks, world.everyone, "fused_kernels")
    if not passes(try_forward, part=LIBRARY):
        return DeltaRules()
    if not trains or not passes(try_backward, part=f"{LIBRARY}'s backward pass"):
        return DeltaRules(without_gradients=library())
    return DeltaRules(with_gradients=library(), without_gradients=library())


def fused_module(name: str | None = None) -> ModuleType:
    """Imports `kernels.fused` or a module of it. A CPU's PyTorch has no Triton, so this is late."""
    return import_module("megatron_ptune.kernels.fused" + (f".{name}" if name else ""))


def _is_on(key: str, wanted: bool | None, world: World) -> bool:
    on_gpu = world.device.type == "cuda"
    if wanted and not (on_gpu or os.environ.get("TRITON_INTERPRET") == "1"):
        raise UserError(f"model.{key}: it needs a GPU. Leave the setting out.")
    return on_gpu if wanted is None else wanted


def _check_weight_format(weights: WeightFormat, device: torch.device, dtype: torch.dtype) -> None:
    if weights.integer_products and not has_integer_products(device):
        raise UserError(
            "model.integer_products needs an x86 CPU. Set model.integer_products=false; on a GPU, "
            "try model.fp8."
        )
    if weights.fp8:
        check_fp8(device, dtype)


def _precision(request: KernelRequest, device: torch.device) -> Precision:
    if request.precision is not None:
        return request.precision
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if has_bf16 else "32"


def _matrix_class(
    request: KernelRequest, choice: KernelChoice, device: torch.device
) -> type[FrozenMatrix]:
    dtype = _DTYPES[choice.precision]
    if not works(MATRICES[choice.matmul], device, dtype):
        raise UserError(
            f"model.matmul: {choice.matmul} cannot multiply {dtype} on this {device.type}. "
            "Set model.matmul=torch."
        )
    if request.transformer_engine:
        check_transformer_engine(device)
        return TEMatrix
    return MATRICES[choice.matmul]


def _fastest_matmul(
    request: KernelRequest, architecture: Architecture, world: World, dtype: torch.dtype
) -> MatmulName:
    if not works(PackedMatrix, world.device, dtype):
        return "torch"
    # In half precision PyTorch's default is oneDNN already, so only packing can gain.
    # Integer products leave only the head, whose few tokens suit oneDNN.
    has_integers = request.weight_format.integer_products
    if dtype == torch.float32 and not has_integers and not onednn_is_faster(dtype):
        return "torch"
    copies_here = local_ranks() / (world.tensor.size * world.pipeline.size)
    weight_bytes = architecture.parameters * dtype.itemsize * copies_here
    return "onednn-packed" if weight_bytes < _MEMORY_SHARE_TO_PACK * host_memory() else "onednn"
