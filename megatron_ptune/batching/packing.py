"""From sequences to a microbatch: one flat run of tokens, with common starts kept once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.batching.kv_cache import KVCache, SlotMapping
from megatron_ptune.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.config.task import Depth, TaskConfig
from megatron_ptune.data.rows import FRAME, Row, TokenIds
from megatron_ptune.kernels.padded_attention import AttentionPlan, Indices, Segment
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.speech.audio import Recording

NO_KEYS: Indices = np.empty(0, np.int64)


@dataclass(frozen=True)
class Placed:
    """A sequence of a microbatch, from its position 0."""

    places: Indices
    """Where each token is in the run; -1 for one that an earlier step computed."""
    keys: Indices
    """Where attention finds each token: its place, or with a cache its slot."""
    source: Indices | None = None
    """The keys of the encoder's tokens that it attends to."""

    def __len__(self) -> int:
        return len(self.keys)

    def start(self, length: int) -> "Placed":
        return Placed(self.places[:length], self.keys[:length], self.source)

    @staticmethod
    def cached(keys: Indices = NO_KEYS, source: Indices | None = None) -> "Placed":
        return Placed(np.full(len(keys), -1), keys, source)


@dataclass(frozen=True)
class PromptPlaces:
    """Where each task's virtual tokens are, when shallow prompts are stacked and deep ones too."""

    offsets: Mapping[str | None, int] = field(default_factory=dict)
    deep: frozenset[str] = frozenset()
    deep_rows: int = 0
    """Attention finds the deep prompts before all other keys."""
    shallow_rows: int = 0

    @classmethod
    def of(cls, tasks: Sequence[TaskConfig], depths: Mapping[str, Depth]) -> Self:
        """Stacked in the order of `depths`."""
        lengths = {task.taskname: task.total_virtual_tokens for task in tasks}
        deep = frozenset(task for task, depth in depths.items() if depth != "input")
        offsets: dict[str | None, int] = {}
        rows = {False: 0, True: 0}
        for task in depths:
            offsets[task] = rows[task in deep]
            rows[task in deep] += lengths[task]
        return cls(offsets, deep, rows[True], rows[False])

    def locate(self, task: str | None, ids: TokenIds) -> tuple[TokenIds, Indices]:
        """The ids, numbered for the stack, and the keys of a deep prompt that they start with."""
        ids, is_virtual = ids.copy(), (ids < 0) & (ids != FRAME)
        ids[is_virtual] -= self.offsets.get(task, 0)
        return ids, (~ids[is_virtual]).astype(np.int64) if task in self.deep else NO_KEYS


NO_PROMPTS = PromptPlaces()


class Packer:
    """Builds one microbatch. With a `pool`, each new token gets a slot that the caller owns."""

    def __init__(
        self,
        device: torch.device,
        prompts: PromptPlaces = NO_PROMPTS,
        pool: KVCache | None = None,
        source_pool: KVCache | None = None,
    ) -> None:
        self._device, self._prompts = device, prompts
        self._pool, self._source_pool = pool, source_pool
        self._source, self._text, self._outputs = _Run(), _Run(), _Run()
        self._source_slots, self._text_slots = [NO_KEYS], [NO_KEYS]
        self._recordings: list[tuple[str, Recording]] = []
        self._stacked_rows = prompts.shallow_rows

    def begin(
        self,
        task: str | None,
        source: TokenIds | None,
        text: TokenIds,
        recordings: Sequence[Recording] = (),
    ) -> tuple[TokenIds, Placed]:
        """Add any encoder's input. Gives the text's ids, and its start that needs no computing."""
        self._recordings += ((task or "", recording) for recording in recordings)
        text, prefix = self._locate(task, text)
        prefix = prefix + (self._pool is not None)
        return text, Placed.cached(prefix, None if source is None else self._encode(task, source))

    def _locate(self, task: str | None, ids: TokenIds) -> tuple[TokenIds, Indices]:
        ids, prefix = self._prompts.locate(task, ids)
        frames = np.flatnonzero(ids == FRAME)
        ids[frames] = ~(self._stacked_rows + np.arange(len(frames)))
        self._stacked_rows += len(frames)
        return ids, prefix

    def _encode(self, task: str | None, ids: TokenIds) -> Indices:
        ids, prefix = self._locate(task, ids)
        places = self._source.next_places(len(ids) - len(prefix))
        keys = np.append(prefix, places + self._prompts.deep_rows)
        self._source.add(ids[len(prefix) :], np.arange(len(prefix), len(ids)), keys, None)
        if self._source_pool is None:
            return places
        self._source_slots.append(self._source_pool.allocate(len(places)))
        return self._source_slots[-1]

    def add_text(self, ids: TokenIds, after: Placed) -> Placed:
        """Add tokens that continue a sequence. Gives the longer sequence."""
        places = self._text.next_places(len(ids))
        keys = places + self._prompts.deep_rows
        if self._pool is not None:
            keys = self._pool.allocate(len(ids))
            self._text_slots.append(keys)
        whole = Placed(np.append(after.places, places), np.append(after.keys, keys), after.source)
        self._text.add(ids, np.arange(len(after), len(whole)), whole.keys, whole.source)
        return whole

    def add_outputs(self, sequence: Placed, positions: Indices) -> None:
        """Ask for final states. Only these go through the rest of the last layer, and the head."""
        self._outputs.add(sequence.places[positions], positions, sequence.keys, sequence.source)

    def finish(self) -> Microbatch:
        device = self._device
        outputs = self._outputs.finish(device)
        return Microbatch(
            self._source.finish(device) if self._source.length else None,
            self._text.finish(device),
            outputs.ids,
            outputs.queries,
            self._cache_slots(self._pool, self._text_slots),
            self._cache_slots(self._source_pool, self._source_slots),
            self._recordings,
        )

    def _cache_slots(self, pool: KVCache | None, slots: list[Indices]) -> SlotMapping | None:
        return None if pool is None else SlotMapping(pool, _joined(slots, self._device))


def pack_rows(
    rows: Sequence[Row], prompts: PromptPlaces, device: torch.device, *, share_prefix: bool = True
) -> Microbatch:
    """The outputs are the rows' targets."""
    packer = Packer(device, prompts)
    begun = [packer.begin(row.task, row.source, row.text[:-1], row.recordings) for row in rows]

    # After an encoder, no two rows' states are alike, even where their tokens are.
    by_task = defaultdict(list)
    for row, own in zip(rows, begun, strict=True):
        if share_prefix and row.source is None:
            by_task[row.task].append(own)
    shared = {}
    for task, group in by_task.items():
        (ids, start), length = group[0], common_length([ids for ids, _ in group])
        shared[task] = packer.add_text(ids[len(start) : length], start)

    for row, (ids, start) in zip(rows, begun, strict=True):
        start = shared.get(row.task, start)
        packer.add_outputs(packer.add_text(ids[len(start) :], start), row.target_positions)
    return packer.finish()


def common_length(sequences: Sequence[TokenIds]) -> int:
    """How many tokens they all start with."""
    shortest = min(map(len, sequences))
    starts = np.stack([ids[:shortest] for ids in sequences])
    differs = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differs[0]) if len(differs) else shortest


class _Run:
    def __init__(self) -> None:
        self.length = 0
        self._ids: list[Indices | TokenIds] = []
        self._own: list[Segment] = []
        self._cross: list[Segment] = []

    def next_places(self, count: int) -> Indices:
        return np.arange(self.length, self.length + count)

    def add(
        self, ids: Indices | TokenIds, positions: Indices, keys: Indices, source: Indices | None
    ) -> None:
        places = self.next_places(len(ids))
        self.length += len(ids)
        self._ids.append(ids)
        self._own.append(Segment(places, positions, keys))
        if source is not None:
            self._cross.append(Segment(places, positions, source))

    def finish(self, device: torch.device) -> TokenRun:
        queries = Queries(
            _joined([segment.positions for segment in self._own], device),
            AttentionPlan(self._own, device),
            AttentionPlan(self._cross, device) if self._cross else None,
        )
        return TokenRun(_joined(self._ids, device), queries)


def _joined(arrays: Sequence[Indices | TokenIds], device: torch.device) -> Tensor:
    return to_device(np.concatenate(arrays, dtype=np.int64), device)
