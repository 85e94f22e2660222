"""From rows to a microbatch: one flat run of tokens, with each task's common start kept once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.data.rows import Row, TokenIds
from megatron_ptune.kernels.attention import AttentionPlan, Indices, Segment


@dataclass(frozen=True)
class Queries:
    """Tokens that a layer computes, and what they attend to."""

    positions: Tensor
    own: AttentionPlan
    cross: AttentionPlan | None = None


@dataclass(frozen=True)
class TokenRun:
    ids: Tensor
    """Vocabulary ids; `~k` stands for row k of the stacked prompts."""
    queries: Queries


@dataclass(frozen=True)
class Microbatch:
    source: TokenRun | None
    text: TokenRun
    output_places: Tensor
    """The tokens of `text` whose final state is wanted, row by row. A shared one may recur."""
    output_queries: Queries


def pack_rows(
    rows: Sequence[Row],
    prompt_offsets: Mapping[str, int],
    device: torch.device,
    *,
    share_prefix: bool = True,
) -> Microbatch:
    """`prompt_offsets` says where each task's vectors start among the stacked prompts."""
    texts, sources = RunBuilder(device), RunBuilder(device)
    source_places = [
        None if row.source is None else sources.add(stacked(row.source, prompt_offsets[row.task]))
        for row in rows
    ]
    inputs = [stacked(row.text[:-1], prompt_offsets[row.task]) for row in rows]

    # After an encoder, no two rows' states are alike, even where their tokens are.
    prefixes: dict[str, Indices] = {}
    if share_prefix and rows[0].source is None:
        by_task = defaultdict(list)
        for row, ids in zip(rows, inputs, strict=True):
            by_task[row.task].append(ids)
        prefixes = {task: texts.add(common_start(group)) for task, group in by_task.items()}

    outputs = OutputBuilder(device)
    for row, ids, source in zip(rows, inputs, source_places, strict=True):
        prefix = prefixes.get(row.task, NO_PLACES)
        places = texts.add(ids[len(prefix) :], after=prefix, source=source)
        outputs.add(row.target_positions, places, source)
    return Microbatch(
        None if rows[0].source is None else sources.finish(), texts.finish(), *outputs.finish()
    )


NO_PLACES: Indices = np.empty(0, np.int64)


def stacked(ids: TokenIds, prompt_offset: int) -> TokenIds:
    """Renumber a row's virtual tokens from its own task's prompt to the stacked prompts."""
    return np.where(ids < 0, ids - prompt_offset, ids)


def common_start(sequences: Sequence[TokenIds]) -> TokenIds:
    shortest = min(map(len, sequences))
    starts = np.stack([ids[:shortest] for ids in sequences])
    differs = np.flatnonzero((starts != starts[0]).any(axis=0))
    return starts[0, : differs[0] if len(differs) else shortest]


class _QueriesBuilder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._count = 0
        self._own: list[Segment] = []
        self._cross: list[Segment] = []

    def _next_places(self, count: int) -> Indices:
        return np.arange(self._count, self._count + count)

    def _attend(self, positions: Indices, keys: Indices, source: Indices | None) -> None:
        queries = self._next_places(len(positions))
        self._count += len(positions)
        self._own.append(Segment(queries, positions, keys))
        if source is not None:
            self._cross.append(Segment(queries, positions, source))

    def _queries(self) -> Queries:
        return Queries(
            self._tensor([segment.positions for segment in self._own]),
            AttentionPlan(self._own, self._device),
            AttentionPlan(self._cross, self._device) if self._cross else None,
        )

    def _tensor(self, arrays: Sequence[Indices | TokenIds]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(self._device)


class RunBuilder(_QueriesBuilder):
    """Lays sequences end to end."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._ids: list[TokenIds] = []

    def add(
        self, ids: TokenIds, *, after: Indices = NO_PLACES, source: Indices | None = None
    ) -> Indices:
        """Add tokens that continue those placed at `after`. Gives the places of them all."""
        places = np.concatenate([after, self._next_places(len(ids))])
        self._ids.append(ids)
        self._attend(np.arange(len(after), len(places)), places, source)
        return places

    def finish(self) -> TokenRun:
        return TokenRun(self._tensor(self._ids), self._queries())


class OutputBuilder(_QueriesBuilder):
    """Picks the tokens that go through the rest of the last layer and the head."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._places: list[Indices] = []

    def add(self, positions: Indices, row_places: Indices, source: Indices | None) -> None:
        self._places.append(row_places[positions])
        self._attend(positions, row_places, source)

    def finish(self) -> tuple[Tensor, Queries]:
        return self._tensor(self._places), self._queries()
