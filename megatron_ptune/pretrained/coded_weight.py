"""A weight of a published quantised checkpoint as it is stored: codes, and scales for groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from megatron_ptune.utils.errors import UserError

_ROWS_AT_ONCE = 100


@dataclass(frozen=True, kw_only=True)
class CodedWeight:
    """A quantised weight: each value is its code less a zero, times a scale, of its group."""

    codes: Tensor
    """[outputs, inputs], one for each value."""
    scales: Tensor
    """[outputs, groups], in float32."""
    groups: Tensor
    """The group of each column."""
    zeros: Tensor | None = None
    """As `scales`."""
    table: Tensor | None = None
    """For codes of 4 bits, the 16 numbers that they stand for."""

    @classmethod
    def plain(cls, values: Tensor) -> Self:
        """Returns a weight that was left unquantised, whose codes are its values."""
        groups = torch.zeros(values.shape[1], dtype=torch.int64)
        return cls(codes=values, scales=torch.ones(len(values), 1), groups=groups)

    def part(self, rows: Tensor, columns: slice) -> Self:
        """Returns a copy of those rows and columns, with only the groups that they use."""
        used, groups = self.groups[columns].unique(return_inverse=True)
        return replace(
            self,
            codes=self.codes[:, columns].index_select(0, rows),
            scales=self.scales[rows][:, used],
            groups=groups,
            zeros=None if self.zeros is None else self.zeros[rows][:, used],
        )

    def values(self) -> Tensor:
        """Returns the whole weight in float32, holding little else beside it at any time."""
        values = torch.empty(self.codes.shape)
        for start in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            codes, target = self.codes[rows], values[rows]
            target.copy_(codes if self.table is None else self.table[codes.long()])
            if self.zeros is not None:
                target -= self.zeros[rows][:, self.groups]
            target *= self.scales[rows][:, self.groups]
        return values


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Returns each row's codes of 4 or 8 bits, in uint8. A word has its first in its lowest."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(1) if bits == 4 else octets


@contextmanager
def explained_faults(checkpoint: str, key: str) -> Iterator[None]:
    """Turns a failure to decode a weight into a message."""
    try:
        yield
    except (KeyError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"{checkpoint}: {key} does not fit its quantization_config ({error!r:.200}). "
            "Fetch the checkpoint again."
        ) from None
