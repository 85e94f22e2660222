"""Telling one set of weights from another, from the slices that the ranks read anyway.

A tensor's checksum is the sum of its entries' float32 bit patterns, weighted by row. Sums of
slices add up, so the result covers every entry and depends on neither the layout, the precision
of the run nor the file format. It notices mistakes; it is no defence against forgery.

Tied tensors go under one name, and count once if they are equal, however many a file holds.
"""

import hashlib
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.parallel.group import Group
from megatron_ptune.pretrained.protocol import Region
from megatron_ptune.utils.errors import UserError

_ROWS_AT_ONCE = 1024  # so that a tensor in half precision has no whole copy in float32


class Fingerprint:
    """A digest of a checkpoint's weights, which is the same on every layout."""

    def __init__(self, device: torch.device) -> None:
        """`device` makes the sums, which take a CPU over a second for a billion weights."""
        self._device = device
        self._sums: dict[tuple[str, str, str], int] = {}

    def add(self, name: str, key: str, region: Region, values: Tensor) -> None:
        """Count `values`, that region of the checkpoint's tensor `key`, under `name`."""
        sums = [_row_sums(rows.to(self._device)) for rows in values.split(_ROWS_AT_ONCE)]
        row_sums = torch.cat(sums).cpu().numpy().view(np.uint64)
        row_numbers = np.arange(region[0].start, region[0].stop, dtype=np.uint64)
        row_weights = 2 * row_numbers + np.uint64(1)
        self._sums[name, key, repr(region)] = int(row_sums @ row_weights)

    def add_copy(self, name: str, key: str) -> None:
        """Count the tensor `key` under `name` too, without reading it again."""
        for (_, read, region), checksum in list(self._sums.items()):
            if read == key:
                self._sums[name, key, region] = checksum

    def combined(self, ranks: Group) -> str:
        # Ranks that read the same region report it under the same key, so it counts once.
        regions: dict[tuple[str, str, str], int] = {}
        for rank, sums in enumerate(ranks.all_gather_object(self._sums)):
            for place, checksum in sums.items():
                if regions.setdefault(place, checksum) != checksum:
                    raise UserError(
                        f"Rank {rank} read another {place[1]} than a rank before it. Give every "
                        "node a copy of the same backbone."
                    )
        totals: Counter[tuple[str, str]] = Counter()
        for (name, key, _), checksum in regions.items():
            totals[name, key] += checksum
        distinct = {(name, total % 2**64) for (name, _), total in totals.items()}
        lines = (f"{name} {total}\n" for name, total in sorted(distinct))
        return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]


def _row_sums(rows: Tensor) -> Tensor:
    rows = rows[..., None].flatten(1)
    if not rows.is_cpu:
        return rows.float().view(torch.int32).long().bitwise_and_(2**32 - 1).sum(dim=1)
    # NumPy widens the bits as it adds, with no copy. bf16's are the upper half of float32's.
    if rows.dtype == torch.bfloat16:
        bits, shift = rows.view(torch.uint16), 16
    else:
        bits, shift = rows.float().view(torch.uint32), 0
    return torch.from_numpy(bits.numpy().sum(axis=1, dtype=np.int64) << shift)
