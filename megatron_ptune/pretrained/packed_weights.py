"""GPTQ, AWQ and MXFP4 checkpoints, shown as float32 weights or in their own codes.

Their libraries hold such weights only for kernels of their own, and a whole layer at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_ptune.pretrained.coded_weight import CodedWeight, explained_faults, unpacked
from megatron_ptune.pretrained.protocol import Region, Weights
from megatron_ptune.pretrained.quantization_config import packing_of

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word AWQ has each of eight neighbouring outputs."""
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")


class PackedWeights(ABC):
    """Weights of which some are packed into several tensors each."""

    def __init__(self, stored: Weights, *, transposes: bool = False) -> None:
        """With `transposes`, packed weights are shown as [inputs, outputs], as GPT-2 has them."""
        self.name, self._stored, self._transposes = stored.name, stored, transposes
        self._packed: dict[str, Any] = {}
        self._plain = dict.fromkeys(stored)
        self._last: tuple[str, CodedWeight] | None = None

    @abstractmethod
    def _unpack(self, place: Any) -> CodedWeight:
        """Returns the weight that `_packed` has at this place."""

    def __contains__(self, key: str) -> bool:
        return key in self._packed or (key in self._plain and key in self._stored)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._plain, *self._packed])

    def shape(self, key: str) -> tuple[int, ...]:
        if (weight := self.coded(key)) is None:
            return self._stored.shape(key)
        return tuple((weight.codes.T if self._transposes else weight.codes).shape)

    def read(self, key: str, region: Region) -> Tensor:
        if (weight := self.coded(key)) is None:
            return self._stored.read(key, region)
        rows, columns = (*region, slice(None))[:2][:: -1 if self._transposes else 1]
        with explained_faults(self.name, key):
            values = weight.part(torch.arange(len(weight.codes))[rows], columns).values()
        return values.T if self._transposes else values

    def coded(self, key: str) -> CodedWeight | None:
        if key not in self._packed:
            return None
        if self._last is None or self._last[0] != key:
            with explained_faults(self.name, key):
                self._last = key, self._unpack(self._packed[key])
        return self._last[1]

    def _whole(self, key: str) -> Tensor:
        return self._stored.read(key, (slice(None),))


class IntegerWeights(PackedWeights):
    """GPTQ's and AWQ's weights: integers in words, with a scale and a zero for each group."""

    def __init__(self, stored: Weights, settings: dict[str, Any], *, transposes: bool) -> None:
        super().__init__(stored, transposes=transposes)
        self._is_awq = settings["quant_method"] == "awq"
        self._has_lowered_zeros = packing_of(settings) == "gptq"
        self._group_size = settings.get("group_size")
        for module in [x.removesuffix(".qweight") for x in stored if x.endswith(".qweight")]:
            self._packed[f"{module}.weight"] = module
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                self._plain.pop(f"{module}.{part}", None)

    def _unpack(self, module: str) -> CodedWeight:
        words, zeros, scales = (
            self._whole(f"{module}.{x}") for x in ("qweight", "qzeros", "scales")
        )
        bits = 32 * zeros.shape[1] // scales.shape[1]  # it may differ from module to module
        if bits not in (4, 8) or {words.dtype, zeros.dtype} != {torch.int32}:
            raise ValueError(f"it has codes of {bits} bits in {words.dtype}")
        if self._is_awq:
            codes, zeros = (_in_awq_order(unpacked(x, bits)).T for x in (words, zeros))
        else:
            if self._has_lowered_zeros:  # each is stored less one, with any borrow from the next
                zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
            codes, zeros = unpacked(words.T, bits), unpacked(zeros, bits).T
        if not (len(codes), len(scales)) == zeros.shape == scales.T.shape:
            raise ValueError(f"it has {list(scales.shape)} scales")
        return CodedWeight(
            codes=codes.contiguous(),
            scales=scales.T.float(),
            groups=self._groups(module, codes.shape[1], len(scales)),
            zeros=zeros.float(),
            table=torch.arange(16.0) if bits == 4 else None,
        )

    def _groups(self, module: str, columns: int, count: int) -> Tensor:
        if f"{module}.g_idx" in self._stored:
            groups = self._whole(f"{module}.g_idx").long()
        else:
            groups = torch.arange(columns) // (columns if count == 1 else self._group_size or 1)
        if len(groups) != columns or groups.unique().tolist() != list(range(count)):
            raise ValueError(f"it has {count} groups of {columns} columns")
        return groups


class Mxfp4Weights(PackedWeights):
    """gpt-oss's stacked experts in MXFP4, shown as each expert's own [outputs, inputs]."""

    def __init__(self, stored: Weights) -> None:
        super().__init__(stored)
        for stack in [x.removesuffix("_blocks") for x in stored if x.endswith("_blocks")]:
            module, _, projection = stack.rpartition(".")
            for expert in range(stored.shape(f"{stack}_blocks")[0]):
                self._packed[f"{module}.{expert}.{projection}.weight"] = stack, expert
            for part in ("blocks", "scales"):
                self._plain.pop(f"{stack}_{part}", None)

    def _unpack(self, place: tuple[str, int]) -> CodedWeight:
        stack, expert = place
        own = (slice(expert, expert + 1),)
        blocks, exponents = (
            self._stored.read(f"{stack}_{x}", own)[0] for x in ("blocks", "scales")
        )
        if blocks.shape[:2] != exponents.shape:
            raise ValueError(f"it has {list(exponents.shape)} scales")
        codes = unpacked(blocks.flatten(1), 4)
        return CodedWeight(
            codes=codes,
            scales=exponents.view(torch.float8_e8m0fnu).float(),
            groups=torch.arange(codes.shape[1]) // (2 * blocks.shape[2]),
            table=torch.cat([_FP4, -_FP4]),
        )


def _in_awq_order(codes: Tensor) -> Tensor:
    return codes.unflatten(1, (-1, len(_AWQ_PLACES)))[:, :, _AWQ_PLACES].flatten(1)
