"""The one factory of the matrices that linears multiply by, in the runtime's weight format."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_ptune.kernels.layer_kernels import PLAIN
from megatron_ptune.kernels.linear.blockwise import BlockwiseMatrix
from megatron_ptune.kernels.linear.fp8 import Fp8Matrix
from megatron_ptune.kernels.linear.frozen import FrozenMatrix, OneDnnMatrix
from megatron_ptune.kernels.linear.grouped import GroupedMatrix, QuantizedGroups, quantized_groups
from megatron_ptune.kernels.linear.integer import IntegerMatrix, fastest_routine
from megatron_ptune.kernels.linear.published import GroupedRows
from megatron_ptune.kernels.linear.quantized import (
    HeldRows,
    Nf4Matrix,
    QuantizedMatrix,
    QuantizedRows,
)
from megatron_ptune.kernels.linear.row_sums import RowSumMatrix, RowTable
from megatron_ptune.kernels.linear.trial import ProductTrial
from megatron_ptune.model.fallback import succeeds_on_all_ranks
from megatron_ptune.model.families.family import TensorSource
from megatron_ptune.model.kernel_selection import fused_module
from megatron_ptune.model.layers.tensor_parallel import ExpertLinear, FrozenLinear
from megatron_ptune.model.loading.weight_reader import WeightReader
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.model.stage import Stage

_Linear = FrozenLinear | ExpertLinear
_Matrix = FrozenMatrix | GroupedMatrix
# Below these, Triton uses no tensor cores, and cannot convert FP8.
_MIN_CAPABILITY = {"int8": (8, 0), "fp8": (8, 9)}


def load_matrix(
    linear: _Linear, sources: list[TensorSource], reader: WeightReader, runtime: Runtime
) -> None:
    """Reads a linear's weight, and gives it the `matrix` that holds it and multiplies by it."""
    rows: HeldRows | None = None
    assert isinstance(linear, nn.Module)
    if kind := runtime.weight_format.quantization:
        rows = reader.quantized(linear, sources, kind)
    elif runtime.keeps_published:
        rows = reader.published(linear, sources)
    held = reader.parameter(linear, "weight", sources) if rows is None else rows
    if isinstance(linear, ExpertLinear):
        linear.matrix = _experts_matrix(linear, held)
    else:
        linear.matrix = _dense_matrix(linear, held, runtime)


def _experts_matrix(linear: ExpertLinear, held: Tensor | HeldRows) -> GroupedMatrix:
    if not isinstance(held, Tensor):
        return quantized_groups(held, linear.experts, linear.weight.dtype)
    dim = linear.split_dims["weight"]
    return GroupedMatrix(held.unflatten(dim, (linear.experts, -1)).movedim(dim, 0).contiguous())


def _dense_matrix(linear: FrozenLinear, held: Tensor | HeldRows, runtime: Runtime) -> FrozenMatrix:
    if isinstance(held, Tensor):
        is_fp8 = runtime.weight_format.fp8 and linear.may_be_fp8
        return Fp8Matrix(held) if is_fp8 else runtime.matrix(held)
    dtype = linear.weight.dtype
    if runtime.weight_format.integer_products:
        assert isinstance(held, QuantizedRows)
        return IntegerMatrix(held, dtype, fastest_routine())
    # Packing pays only for a weight that stays.
    routine = OneDnnMatrix if issubclass(runtime.matrix, OneDnnMatrix) else FrozenMatrix
    if isinstance(held, QuantizedRows) and held.kind == "int8" and held.codes.is_cpu:
        return RowSumMatrix(RowTable(held), dtype, routine)
    if isinstance(held, QuantizedRows | GroupedRows) and held.codes.is_cpu:
        return BlockwiseMatrix(held, dtype, routine)
    return QuantizedMatrix(held, dtype, routine)


def fuse_products(stage: Stage) -> None:
    """Gives quantised matrices a GPU's fused products, if those pass a trial on every rank.

    All ranks call it together, once the weights are loaded. No weight is copied.
    """
    runtime, device = stage.runtime, stage.runtime.world.device
    if runtime.kernels is PLAIN or device.type != "cuda":
        return
    fused: dict[Any, _Matrix] = {}

    def attempt() -> None:
        for module in stage.modules():
            if isinstance(module, _Linear) and (matrix := _fused_form(module.matrix, device)):
                fused[module] = matrix
        for module in {_kind_of(module): module for module in fused}.values():
            _try(module, fused[module], device)

    part = "The fused product of quantised weights"
    if succeeds_on_all_ranks(runtime.world.everyone, "fused_kernels", attempt, part):
        for module, matrix in fused.items():
            module.matrix = matrix


def _fused_form(plain: object, device: torch.device) -> _Matrix | None:
    if isinstance(plain, Fp8Matrix):
        return plain.through(fused_module("triton_fp8").FUSED_FP8)
    if not isinstance(plain, QuantizedMatrix | QuantizedGroups):
        return None
    rows = plain.rows
    if not isinstance(rows, QuantizedRows):
        return None
    if rows.kind == "nf4":
        serves = isinstance(plain, QuantizedMatrix) and rows.has_whole_blocks
        return Nf4Matrix(rows, plain.dtype) if serves else None
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY[rows.kind]:
        return None
    if isinstance(plain, QuantizedGroups):
        return fused_module("byte_matrices").ByteGroups(rows, plain.experts, plain.dtype)
    return fused_module("byte_matrices").ByteMatrix(rows, plain.dtype)


def _kind_of(linear: _Linear) -> object:
    """A key that is equal for linears which launch the same kernels."""
    weight = linear.weight
    return type(linear), weight.shape, weight.dtype, getattr(linear, "bias", None) is None


def _try(module: _Linear, fused: _Matrix, device: torch.device) -> None:
    dtype = module.weight.dtype
    if isinstance(module, ExpertLinear) and isinstance(fused, QuantizedGroups):
        ProductTrial(fused.rows.width, device, dtype).experts(fused, module.matrix, module.experts)
    elif isinstance(module, FrozenLinear) and isinstance(fused, FrozenMatrix):
        width = module.weight.shape[1]
        ProductTrial(width, device, dtype).matrix(fused, module.matrix, module.matmul_bias)
