"""A distributed checkpoint's tensors, with each fused projection shown as its parts.

`linear_qkv.weight` becomes `linear_qkv.query.weight` and so on. A part is some of the stored rows.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.pretrained.megatron.adapters import LowRankUpdate
from megatron_ptune.pretrained.megatron.chunked import ChunkedTensor, Rows
from megatron_ptune.pretrained.protocol import Region
from megatron_ptune.utils.errors import UserError, first_few

_GATED_PARTS = {"_w": "gate", "_v": "up"}


@dataclass(frozen=True)
class _Part:
    tensor: ChunkedTensor
    rows: Rows
    update: LowRankUpdate | None
    update_rows: Rows


class McoreWeights:
    """A megatron-core checkpoint's tensors, as `Weights`."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, ChunkedTensor],
        updates: Mapping[str, LowRankUpdate],
        architecture: Architecture,
        *,
        rotary_interleaved: bool,
    ) -> None:
        self.name, self._tensors, self._updates = name, tensors, updates
        self._layer = architecture.layers[0]  # megatron-core's all have the same sizes
        self._head_rows = np.arange(architecture.head_size)
        if rotary_interleaved and self._layer.self_attention.rotary:
            # Our rotation pairs halves. Scores are the same in any order of a head's features.
            width = int(architecture.head_size * self._layer.self_attention.rotary.fraction)
            self._head_rows[:width] = self._head_rows[:width].reshape(-1, 2).T.flatten()
        self._parts: dict[str, _Part] = {}
        for key in tensors:
            self._add(key)
        if unmerged := [x for x in updates if x not in tensors and f"{x}_w" not in tensors]:
            raise UserError(
                f"{name}: its LoRA changes {first_few(unmerged)}, which the base does not have. "
                "Name the base that it was trained on."
            )

    def __contains__(self, key: str) -> bool:
        return key in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def shape(self, key: str) -> tuple[int, ...]:
        part = self._parts[key]
        return len(part.rows), *part.tensor.shape[1:]

    def read(self, key: str, region: Region) -> Tensor:
        part, (rows, *columns) = self._parts[key], region
        values = _read(part.tensor, part.rows[rows], *columns)
        if part.update is None:
            return values
        down = _read(part.update.down, np.arange(part.update.down.shape[0]), *columns)
        up = _read(part.update.up, part.update_rows[rows])
        # In float64, so that what is rounded to float32 does not depend on the slices.
        merged = values.double().addmm_(up.double(), down.double(), alpha=part.update.scale)
        return merged.float()

    def factors(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yields each key whose weight a LoRA changes, with its A and its scaled B."""
        for key, part in self._parts.items():
            if update := part.update:
                down = _read(update.down, np.arange(update.down.shape[0]))
                yield key, down.float(), update.scale * _read(update.up, part.update_rows).float()

    def _add(self, key: str) -> None:
        tensor, (module, _, kind) = self._tensors[key], key.rpartition(".")
        count = (*tensor.shape, 1)[0]
        fused_count, parts = count, {"": np.arange(count)}
        if kind[-2:] in _GATED_PARTS:
            name, kind, fused_count = _GATED_PARTS[kind[-2:]], kind[:-2], 2 * count
            parts = {name: np.arange(count) + (name == "up") * count}
            stored_rows = np.tile(np.arange(count), 2)
        else:
            if kind in ("weight", "bias"):
                parts = self._projections(module.rpartition(".")[2], tensor) or parts
            stored_rows = self._stored_rows(key)
        update, update_rows = self._updates.get(f"{module}.{kind}"), np.arange(fused_count)
        if update is not None:
            update_rows = self._update_rows(module, update, (fused_count, *tensor.shape[1:]))
        for name, rows in parts.items():
            part = _Part(tensor, stored_rows[rows], update, update_rows[rows])
            self._parts[".".join(filter(None, [module, name, kind]))] = part

    def _projections(self, module: str, tensor: ChunkedTensor) -> dict[str, Rows]:
        """The rows of each that a module fuses, or has in another order."""
        (heads, groups, size), mlp = self._layer.self_attention.head_shape, self._layer.mlp

        def rows(*shape: int) -> Rows:
            if tensor.shape[:1] != (count := math.prod(shape),):
                raise UserError(
                    f"{tensor.name} has the shape {list(tensor.shape)}, but its config calls for "
                    f"{count} rows. Use the config that came with the weights."
                )
            return np.arange(count).reshape(shape)

        match module:
            case "linear_qkv":
                by_group = rows(groups, heads // groups + 2, size)
                return {
                    "query": by_group[:, :-2, self._head_rows].flatten(),
                    "key": by_group[:, -2, self._head_rows].flatten(),
                    "value": by_group[:, -1].flatten(),
                }
            case "linear_kv":
                keys, values = rows(heads, 2, size).transpose(1, 0, 2)
                return {"key": keys.flatten(), "value": values.flatten()}
            case "linear_fc1" if mlp.gated:
                return dict(zip(_GATED_PARTS.values(), rows(2, mlp.size), strict=True))
            case "q_layernorm" | "k_layernorm":
                return {"": rows(size)[self._head_rows]}
        return {}

    def _stored_rows(self, key: str) -> Rows:
        """Before core 0.8, a gated bias was each rank's gate and up in turn."""
        tensor, weight = self._tensors[key], self._tensors.get(key.replace(".bias", ".weight"))
        count = (*tensor.shape, 1)[0]
        is_gated_bias = key.endswith("linear_fc1.bias") and self._layer.mlp.gated
        if is_gated_bias and weight and weight.row_chunks == 2 * tensor.row_chunks:
            return _regrouped(count, tensor.row_chunks, 2)
        return np.arange(count)

    def _update_rows(self, module: str, update: LowRankUpdate, shape: tuple[int, ...]) -> Rows:
        """Some releases save each rank's halves of fc1 apart, and some do not, gated or not."""
        rank = update.down.shape[0]
        if (update.up.shape, update.down.shape) != ((shape[0], rank), (rank, *shape[1:])):
            raise UserError(
                f"{update.up.name} does not fit the base's {list(shape)}. Name the base that the "
                "adapter was trained on."
            )
        ranks = update.down.row_chunks
        if module.endswith("linear_fc1"):
            if self._layer.mlp.gated and update.up.row_chunks == ranks:
                return _regrouped(shape[0], ranks, 2)
            if not self._layer.mlp.gated and update.up.row_chunks == 2 * ranks:
                return _regrouped(shape[0], 2, ranks)
        return np.arange(shape[0])


def _regrouped(count: int, outer: int, inner: int) -> Rows:
    """Rows that are stored in [outer, inner] blocks, in the order [inner, outer]."""
    return np.arange(count).reshape(outer, inner, -1).transpose(1, 0, 2).flatten()


def _read(tensor: ChunkedTensor, rows: Rows, columns: slice = slice(None)) -> Tensor:
    return torch.from_numpy(tensor.read(rows, columns)).view(getattr(torch, tensor.dtype))
