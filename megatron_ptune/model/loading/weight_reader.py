"""Reading a rank's slices of a checkpoint's tensors, one tensor at a time."""

from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.config.model_section import Quantization
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.linear.published import GroupedRows, joined_rows
from megatron_ptune.kernels.linear.quantized import HeldRows, QuantizedRows, columns_to_read
from megatron_ptune.model.families.family import TensorSource
from megatron_ptune.model.layers.tensor_parallel import VocabularyTable
from megatron_ptune.model.loading.fingerprint import Fingerprint
from megatron_ptune.parallel.group import Group
from megatron_ptune.pretrained.coded_weight import CodedWeight
from megatron_ptune.pretrained.protocol import Region, Weights, coded_weight
from megatron_ptune.utils.errors import UserError

_ROWS_AT_ONCE = 1024


class WeightReader:
    """Reads parameters onto a device, and adds all that it reads to the `fingerprint`."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._tables: dict[str, Tensor] = {}
        self.fingerprint = Fingerprint(device)

    def parameter(self, module: nn.Module, kind: str, sources: list[TensorSource]) -> Tensor:
        weight = torch.zeros_like(module.get_parameter(kind), device=self._device)
        parts = parameter_parts(module, kind, weight)
        for (target, dim, share), source in zip(parts, sources, strict=True):
            values = read_checked(self._weights, source, target.shape, dim, share, self.fingerprint)
            target.narrow(dim, 0, len(share.span)).copy_(values)
        return weight

    def quantized(
        self, module: nn.Module, sources: list[TensorSource], kind: Quantization
    ) -> QuantizedRows:
        """A linear's weight, quantised a source at a time, with the sources' outputs in turn."""
        parts = parameter_parts(module, "weight", module.get_parameter("weight"))
        first, dim, share = parts[0]
        columns = slice(None)
        if dim == 1:  # its parts then all have the same share
            span = columns_to_read(kind, share.span, share.whole)
            columns = slice(share.span.start - span.start, share.span.stop - span.start)
        values = (self._to_quantize(*part, x, kind) for part, x in zip(parts, sources, strict=True))
        shape = sum(len(target) for target, _, _ in parts), first.shape[1]
        return QuantizedRows.of(kind, values, shape, columns, self._device)

    def published(self, module: nn.Module, sources: list[TensorSource]) -> HeldRows | None:
        """The weight in the checkpoint's own codes, or None if no part of it is quantised."""
        if not any(coded_weight(self._weights, x.key_in(self._weights)) for x in sources):
            return None
        parts = parameter_parts(module, "weight", module.get_parameter("weight"))
        return joined_rows([self._coded(*part, x) for part, x in zip(parts, sources, strict=True)])

    def _coded(self, target: Tensor, dim: int, share: Share, source: TensorSource) -> GroupedRows:
        # The fingerprint is that of the values, which also shows any fault in their files.
        values = read_checked(self._weights, source, target.shape, dim, share, self.fingerprint)
        whole = coded_weight(self._weights, source.key_in(self._weights))
        if whole is None:
            part = CodedWeight.plain(values.to(target.dtype))
        else:
            _, region = _locate(target.shape, source, dim, share)
            rows, columns = region[::-1] if source.transposed else region
            part = whole.part(_own_rows(torch.arange(rows.start, rows.stop), source), columns)
        return GroupedRows.of(part, target.shape, self._device)

    def _to_quantize(
        self, target: Tensor, dim: int, share: Share, source: TensorSource, kind: Quantization
    ) -> Tensor:
        values = read_checked(self._weights, source, target.shape, dim, share, self.fingerprint)
        if dim == 0:
            spare = share.size - len(share.span)
            return F.pad(values, (0, 0, 0, spare)) if spare else values
        wider = replace(share, span=columns_to_read(kind, share.span, share.whole))
        if wider == share:
            return values
        return read_checked(self._weights, source, target.shape, dim, wider, None)

    def table(self, module: VocabularyTable, source: TensorSource) -> Tensor:
        """An embedding or head. Tied tables share their memory, unless their values differ."""
        key = source.key_in(self._weights)
        if key in self._tables:
            self.fingerprint.add_copy(source.keys[0], key)
            return self._tables[key]
        table = self.parameter(module, "weight", [source])
        if source.own is not None:
            table = next(filter(table.equal, self._tables.values()), table)
        self._tables[key] = table
        return table

    def centered_table(
        self, module: VocabularyTable, source: TensorSource, group: Group
    ) -> tuple[Tensor, Tensor]:
        """The table less its mean row, and that row. Rounding first would lose the digits."""
        table = torch.zeros_like(module.weight, device=self._device)
        ((_, dim, share),) = parameter_parts(module, "weight", table)
        values = read_checked(self._weights, source, table.shape, dim, share, self.fingerprint)
        blocks = values.split(_ROWS_AT_ONCE)  # so that there is no whole copy in float32
        total = torch.stack([block.float().sum(dim=0) for block in blocks]).sum(dim=0)
        mean = group.all_reduce_(total.to(self._device)) / share.whole
        for target, block in zip(table[: len(values)].split(_ROWS_AT_ONCE), blocks, strict=True):
            target.copy_(block.to(mean) - mean)
        return table, mean


def parameter_parts(
    module: nn.Module, kind: str, weight: Tensor
) -> list[tuple[Tensor, int, Share]]:
    """For each source of a parameter: its view, the split dimension, and this rank's share."""
    split_dim = getattr(module, "split_dims", {}).get(kind)
    if split_dim is None:
        return [(weight, 0, Share.even(len(weight), 0, 1))]
    shares = cast(list[Share], module.shares)
    parts = weight.split([share.size for share in shares], split_dim)
    return [(part, split_dim, share) for part, share in zip(parts, shares, strict=True)]


def read_checked(
    weights: Weights,
    source: TensorSource,
    local_shape: torch.Size,
    split_dim: int,
    share: Share,
    fingerprint: Fingerprint | None,
) -> Tensor:
    """Reads a share of a source as [outputs, inputs], and checks its shape and dtype."""
    key = source.key_in(weights)
    shape, region = _locate(local_shape, source, split_dim, share)
    if weights.shape(key) != tuple(shape):
        raise UserError(
            f"{weights.name}: {key} has the shape {list(weights.shape(key))}, but its config "
            f"calls for {shape}. Use the config that came with the weights."
        )
    values = weights.read(key, region)
    if not values.is_floating_point() or values.element_size() == 1:
        raise UserError(f"{weights.name}: {key} is {values.dtype}. Use unquantised weights.")
    if fingerprint is not None:
        fingerprint.add(source.keys[0], key, region, values)
    return _own_rows(values.T if source.transposed else values, source)


def _own_rows(rows: Tensor, source: TensorSource) -> Tensor:
    """The source's own outputs, where several projections take turns in one tensor."""
    if source.interleaved is None:
        return rows
    index, parts, size = source.interleaved
    return rows.unflatten(0, (-1, parts, size))[:, index].flatten(0, 1)


def _locate(
    local_shape: torch.Size, source: TensorSource, split_dim: int, share: Share
) -> tuple[list[int], Region]:
    """The shape that the checkpoint's tensor must have, and this rank's region of it."""
    shape, spans = list(local_shape), [range(size) for size in local_shape]
    shape[split_dim], spans[split_dim] = share.whole, share.span
    before, after = source.other_rows
    parts = 1 if source.interleaved is None else source.interleaved.parts
    spans[0] = range(before + parts * spans[0].start, before + parts * spans[0].stop)
    shape[0] = before + parts * shape[0] + after
    region = tuple(slice(span.start, span.stop) for span in spans)
    if source.transposed:
        return shape[::-1], region[::-1]
    return shape, region
