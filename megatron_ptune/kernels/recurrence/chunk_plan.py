"""The order in which a recurrence goes through packed rows.

Rows that share a prefix form a tree. It is cut into chunks, at most `CHUNK` tokens long and at
every branch. A *wave* has the chunks whose states follow from those of the wave before.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from megatron_ptune.kernels.attention.plan import Indices
from megatron_ptune.kernels.budgets import CHUNK
from megatron_ptune.kernels.transfer import to_device


class Stretch(NamedTuple):
    """Consecutive tokens of the run. Stretches follow each other, from token 0."""

    tokens: range
    origin: int
    """The earlier token that it continues; or `~n`, for the n-th of the given states."""


class ChunkPlan:
    def __init__(
        self,
        stretches: Sequence[Stretch],
        kept: Sequence[int],
        history_length: int,
        device: torch.device,
    ) -> None:
        """`kept` are the tokens after which the state is wanted."""
        self.num_tokens = stretches[-1].tokens.stop
        waves = _waves(stretches, kept)
        chunks = [chunk for wave in waves for chunk in wave]
        width = max(len(chunk.tokens) for chunk in chunks)
        members = np.full((len(chunks), width), self.num_tokens)
        for row, chunk in zip(members, chunks, strict=True):
            row[: len(chunk.tokens)] = chunk.tokens

        self.members = to_device(members, device)
        """[chunks, width]: each chunk's tokens, padded with the one after the run's last."""
        self.places = to_device(members.ravel().argsort()[: self.num_tokens], device)
        """Where each token is among those."""
        self.origins = [to_device(x, device) for x in _origins(waves)]
        """For each wave, its chunks' places in the wave before, or among the given states."""
        ends = {chunk.tokens[-1]: number for number, chunk in enumerate(chunks)}
        self.kept_chunks = to_device(np.array([ends[token] for token in kept], np.int64), device)
        windows = _windows(stretches, history_length)
        self.windows = to_device(windows.T.copy(), device)
        """[kernel size, tokens]: the convolution's inputs. The given ones follow the run's."""
        self.kept_histories = to_device(windows[list(kept), 1:], device)


def _waves(stretches: Sequence[Stretch], kept: Sequence[int]) -> list[list[Stretch]]:
    cuts = np.unique([*kept, *(x.origin for x in stretches if x.origin >= 0)]).astype(int) + 1
    waves: dict[int, list[Stretch]] = defaultdict(list)
    wave_after: dict[int, int] = {}
    for tokens, origin in stretches:
        inside = cuts[cuts.searchsorted(tokens.start, "right") : cuts.searchsorted(tokens.stop)]
        for start, stop in pairwise([tokens.start, *inside.tolist(), tokens.stop]):
            for first in range(start, stop, CHUNK):
                chunk = Stretch(range(first, min(first + CHUNK, stop)), origin)
                wave = 0 if origin < 0 else wave_after[origin]
                waves[wave].append(chunk)
                origin = chunk.tokens[-1]
                wave_after[origin] = wave + 1
    return list(waves.values())


def _origins(waves: Sequence[Sequence[Stretch]]) -> list[Indices]:
    origins = [np.array([~chunk.origin for chunk in waves[0]])]
    for before, wave in pairwise(waves):
        places = {chunk.tokens[-1]: place for place, chunk in enumerate(before)}
        origins.append(np.array([places[chunk.origin] for chunk in wave]))
    return origins


def _windows(stretches: Sequence[Stretch], history_length: int) -> Indices:
    count = stretches[-1].tokens.stop
    windows = np.empty((count, history_length + 1), np.int64)
    for tokens, origin in stretches:
        if origin < 0:
            history = count + ~origin * history_length + np.arange(history_length)
        else:
            history = windows[origin, 1:]
        inputs = np.append(history, tokens)
        offsets = np.arange(len(tokens))[:, None] + np.arange(history_length + 1)
        windows[tokens.start : tokens.stop] = inputs[offsets]
    return windows
