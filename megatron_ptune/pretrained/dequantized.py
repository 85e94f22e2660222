"""A published quantised checkpoint, shown as one of float32 weights, or in its own codes."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_ptune.pretrained.bitsandbytes_import import bitsandbytes
from megatron_ptune.pretrained.coded_weight import CodedWeight, explained_faults, unpacked
from megatron_ptune.pretrained.packed_weights import IntegerWeights, Mxfp4Weights
from megatron_ptune.pretrained.protocol import Region, Weights
from megatron_ptune.pretrained.quantization_config import weight_schemes
from megatron_ptune.utils.errors import UserError

# They belong to a weight, or to the quantised activations and KV cache that we do without.
_SIDE_TENSORS = (
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_shape", "weight_g_idx"),
    *("input_scale", "input_zero_point", "activation_scale", "q_scale", "k_scale", "v_scale"),
)
# AWQ's for an ungated MLP's activation, and FP8's for stacked experts.
_UNREAD_SCALES = re.compile(r"\.(act|act_fn|gelu_impl)\.scales$|\.experts\.\w+_scale(_inv)?$")
_WORD_BITS = 32


def dequantized(stored: Weights, settings: dict[str, Any], *, transposes: bool) -> Weights:
    """Returns a quantised checkpoint's weights, to be read as float32 or in their own codes."""
    if key := next(filter(_UNREAD_SCALES.search, stored), None):
        raise UserError(
            f"{stored.name} has the scales {key}, which are not implemented. Name the unquantised "
            "model, and set model.quantization."
        )
    if settings["quant_method"] in ("gptq", "awq"):
        return IntegerWeights(stored, settings, transposes=transposes)
    if settings["quant_method"] == "mxfp4":
        return Mxfp4Weights(stored)
    return DequantizedWeights(stored, settings, transposes=transposes)


class DequantizedWeights:
    """The weights of bitsandbytes, compressed-tensors and FP8 checkpoints."""

    def __init__(self, stored: Weights, settings: dict[str, Any], *, transposes: bool) -> None:
        """bitsandbytes has every weight as [outputs, inputs], which GPT-2's own files have not."""
        self.name, self._stored, self._transposes = stored.name, stored, transposes
        blocks = [scheme.get("block_structure") for scheme in weight_schemes(settings)]
        self._block = settings.get("weight_block_size") or next(iter(blocks), None)
        self._keys: dict[str, str] = {}
        self._states: dict[str, list[str]] = {}
        for key in stored:
            weight, dot, _ = key.partition(".weight.")
            if dot:
                self._states.setdefault(f"{weight}.weight", []).append(key)
            elif not key.endswith(_SIDE_TENSORS):
                self._keys[key.removesuffix("_packed")] = key
        self._last: tuple[str, Tensor] | None = None

    def __contains__(self, key: str) -> bool:
        return key in self._keys and self._keys[key] in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def shape(self, key: str) -> tuple[int, ...]:
        if self._is_quantized(key):
            return tuple(self._expanded(key).shape)
        return self._stored.shape(key)

    def read(self, key: str, region: Region) -> Tensor:
        if self._is_quantized(key):
            return self._expanded(key)[region]
        return self._stored.read(key, region)

    def coded(self, key: str) -> CodedWeight | None:
        """Returns a weight's codes, if it is quantised and is stored as [outputs, inputs]."""
        with explained_faults(self.name, key):
            if key in self._states:
                return self._four_bit_codes(key)
            return self._scaled(key) if self._is_quantized(key) and not self._transposes else None

    def _is_quantized(self, key: str) -> bool:
        has_scales = f"{key}_scale" in self._stored or f"{key}_scale_inv" in self._stored
        return has_scales or key in self._states or self._keys[key] != key

    def _expanded(self, key: str) -> Tensor:
        if self._last is None or self._last[0] != key:
            self._last = None
            with explained_faults(self.name, key):
                values = self._four_bit(key) if key in self._states else self._scaled(key).values()
            self._last = key, values
        return self._last[1]

    def _whole(self, key: str) -> Tensor:
        return self._stored.read(key, tuple(slice(None) for _ in self._stored.shape(key)))

    def _four_bit_state(self, key: str) -> Any:
        parts = {x: self._whole(x) for x in self._states[key]}
        return bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))

    def _four_bit(self, key: str) -> Tensor:
        state = self._four_bit_state(key)
        state.dtype = torch.float32
        values = bitsandbytes().functional.dequantize_4bit(self._whole(key), state)
        return values.T if self._transposes else values

    def _four_bit_codes(self, key: str) -> CodedWeight:
        state = self._four_bit_state(key)
        (rows, columns), scales = state.shape, state.absmax
        if state.nested:
            scales = bitsandbytes().functional.dequantize_blockwise(scales, state.state2)
            scales = scales + state.offset
        # Its blocks run on from one row into the next, so they are cut to a size that both share.
        size = math.gcd(columns, state.blocksize)
        scales = scales.float().repeat_interleave(state.blocksize // size)
        octets = self._whole(key).flatten().view(torch.uint8)
        codes = torch.stack([octets >> 4, octets & 15], dim=1).flatten()
        return CodedWeight(
            codes=codes[: rows * columns].view(rows, columns),
            scales=scales[: rows * columns // size].view(rows, -1),
            groups=torch.arange(columns) // size,
            table=state.code.float(),
        )

    def _scaled(self, key: str) -> CodedWeight:
        codes, zero_key = self._whole(self._keys[key]), f"{key}_zero_point"
        scale_key = f"{key}_scale" if f"{key}_scale" in self._stored else f"{key}_scale_inv"
        if codes.is_floating_point() and codes.itemsize > 1:
            raise UserError(
                f"{self.name}: {key} has scales, but was not saved compressed. Save it "
                "compressed, or name the unquantised model and set model.quantization."
            )
        scales = self._whole(scale_key)
        if scales.dtype == torch.uint8:  # powers of two, as their exponents
            scales = scales.view(torch.float8_e8m0fnu)
        zeros = self._whole(zero_key) if zero_key in self._stored else None
        table = None
        if codes.dtype == torch.int32:
            rows, columns = self._whole(f"{key}_shape").tolist()
            bits = 4 if codes.shape[1] == math.ceil(4 * columns / _WORD_BITS) else 8
            codes = _signed(codes, bits)[:, :columns]
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _signed(zeros.T, bits)[:, :rows].T
            if bits == 4:
                codes, table = (codes + 8).view(torch.uint8), torch.arange(-8.0, 8.0)
        scales, groups = self._by_group(scales, codes.shape, key)
        if zeros is not None:  # a symmetric scheme may store them too
            zeros = self._by_group(zeros, codes.shape, key)[0] if zeros.float().any() else None
        return CodedWeight(codes=codes, scales=scales, groups=groups, zeros=zeros, table=table)

    def _by_group(self, scales: Tensor, shape: torch.Size, key: str) -> tuple[Tensor, Tensor]:
        """Each row's scales and each column's group, from a tensor's, rows', groups' or blocks'."""
        rows, columns = shape
        if scales.numel() == 1:
            one_group = torch.zeros(columns, dtype=torch.int64)
            return scales.float().view(1, 1).expand(rows, 1), one_group
        scales = scales.float().reshape(len(scales), -1)
        if f"{key}_g_idx" in self._stored and (groups := self._whole(f"{key}_g_idx")).min() >= 0:
            return scales, groups.long()
        places = []
        for dim, size in enumerate(shape):
            step = self._block[dim] if self._block else size // scales.shape[dim]
            if math.ceil(size / step) != scales.shape[dim]:
                raise ValueError(f"it has {list(scales.shape)} scales")
            places.append(torch.arange(size) // step)
        return scales[places[0]], places[1]


def _signed(words: Tensor, bits: int) -> Tensor:
    """Returns the values of packed codes, which are offset so that none is negative."""
    return (unpacked(words, bits) - 2 ** (bits - 1)).view(torch.int8)  # it wraps around
