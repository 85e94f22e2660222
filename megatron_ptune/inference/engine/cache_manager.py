"""Which slots of the KV cache each running sequence has."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from megatron_ptune.config.specs.prompt import layer_name
from megatron_ptune.data.rows import EXTERNAL, TokenIds
from megatron_ptune.inference.engine.cache_size import slot_shape
from megatron_ptune.inference.engine.prefix_cache import Prefix, PrefixCache
from megatron_ptune.inference.engine.sequences import DecodeSequence, ScoreSequence
from megatron_ptune.inference.engine.state_manager import SequenceStates, StateManager
from megatron_ptune.kernels.attention.plan import Indices
from megatron_ptune.kernels.budgets import CHUNK
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.batching.decode_batch import DecodeBatch
from megatron_ptune.model.batching.kv_cache import KVCache, SlotTable
from megatron_ptune.model.batching.microbatch import LONG_ROW
from megatron_ptune.model.prompts.prompt_registry import PromptRegistry
from megatron_ptune.model.prompts.prompted_stage import PromptedStage

CachedSequence = DecodeSequence | ScoreSequence


@dataclass(eq=False)
class Allocation:
    """The slots and the progress of one running sequence."""

    prefix: Prefix
    ids: TokenIds
    """What the prefill covers, from position 0."""
    keys: Indices
    """The slots of those."""
    encoder_keys: Indices
    choices: Indices
    scheduled: int
    """How many positions are in the cache, or will be after this step."""
    is_longrope: bool
    """Whether it is longer than the architecture's `longrope_threshold`."""
    states: SequenceStates | None
    """If the backbone has recurrent layers."""
    choice_work: int
    """In tokens. A recurrence takes a whole chunk, and a state, for each choice."""
    global_keys: int
    chunk_start: int = 0
    decoded: list[int] = field(default_factory=list)
    """The slots of the tokens after the prefill, in all its branches. This step's are the last."""
    decoding: int = 0
    """How many tokens this step decodes."""
    lines: list[int] = field(default_factory=list)
    """Each branch's line of the slot table."""
    encoder_line: int | None = None
    runs_encoder: bool = False
    """Whether its prefill fills `encoder_keys`, which another sequence's may have done."""

    @property
    def is_prefilled(self) -> bool:
        return self.scheduled >= len(self.ids)

    @property
    def step_tokens(self) -> int:
        if self.decoding:
            return self.decoding
        encoded = len(self.encoder_keys) * self.runs_encoder
        others = encoded + self.choice_work if self.is_prefilled else 0
        return self.scheduled - self.chunk_start + others


class _Query(NamedTuple):
    """A token that is decoded: where it attends, and where its own key goes."""

    id: int
    slot: int
    line: int
    length: int
    global_keys: int
    encoder_line: int
    encoder_length: int
    adapter: int


class CacheManager:
    """The allocator of the KV cache, with its prefix cache and any recurrent states.

    Unused prefixes are evicted before the cache takes more memory, unless it has it already.
    """

    def __init__(
        self, model: PromptedStage, registry: PromptRegistry, size: int, max_states: int
    ) -> None:
        self._stage, self._registry = model.stage, registry
        self._shares_prefixes, self._device = model.can_share_prefix, model.world.device
        self._longrope_threshold = model.stage.architecture.longrope_threshold
        self.cache = KVCache(size)
        self.states = StateManager(max_states) if model.stage.architecture.recurrences else None
        self.prefixes = PrefixCache(self.cache, self.states.drop if self.states else None)
        self.allocations: dict[CachedSequence, Allocation] = {}
        self.reused_tokens = 0
        self._table = SlotTable(self._device)
        self._sources: dict[Hashable, list[Allocation]] = {}
        """The running sequences that have one input to the encoder, and share its slots."""

    @property
    def slots_held(self) -> int:
        """The slots of running sequences. The rest of those in use can be evicted."""
        return self.cache.slots_in_use - self.prefixes.evictable_slots

    def take_all_memory(self) -> None:
        self.cache.grow(self.cache.size)
        stage = self._stage
        for layer in stage.cached_layers:
            shape = 0, *slot_shape(stage, layer)
            nothing = torch.empty(shape, dtype=stage.runtime.dtype, device=self._device)
            self.cache.write(layer, nothing.new_empty(0, dtype=torch.int64), nothing)

    def make_room(self, tokens: Collection[int], max_running: int) -> None:
        """Grow once for sequences that may come to that many tokens, rather than as they do.

        Each growth moves a cache or the slot table, and so costs all CUDA graphs.
        """
        if sum(tokens) > self.cache.capacity:
            self.cache.grow(min(self.cache.size, sum(tokens) * 3 // 2))
        sequences = min(max_running, 1 << (len(tokens) - 1).bit_length())
        lines_each = 1 + self._stage.architecture.has_encoder
        self._table.make_room(lines_each * sequences, max(tokens))
        if self.states:
            self.states.make_room(sequences)

    def reserve(self, sequence: CachedSequence, budget: int) -> int:
        """Reserve a sequence's next step. Returns its tokens, or 0 if the cache has no room."""
        held = self.allocations.get(sequence)
        if (
            held
            and held.is_prefilled
            and not held.is_longrope
            and self._is_longrope(held.scheduled + 1)
        ):
            self.free(sequence)  # all of its keys are rotated otherwise from now on
        allocation = self.allocations.get(sequence) or self._admit(sequence)
        if allocation is None:
            return 0
        if not allocation.is_prefilled:
            self._next_chunk(sequence, allocation, budget)
            return allocation.step_tokens
        assert isinstance(sequence, DecodeSequence)
        count = len(sequence.step_ids)
        if self.slots_held + count > self.cache.size:
            return 0
        allocation.decoded += self._allocate(count).tolist()
        allocation.decoding = count
        allocation.scheduled += count // sequence.branches
        return count

    def room_for_draft(self, sequence: CachedSequence) -> int:
        """Returns how many tokens a sequence can decode beside its next, and then take back."""
        allocation = self.allocations.get(sequence)
        if allocation is None or not allocation.is_prefilled or sequence.branches > 1:
            return 0
        if self.states:  # a recurrent state cannot go back
            return 0
        room = (self.cache.size - self.slots_held) // len(self.allocations) - 1
        if self._longrope_threshold is not None and not allocation.is_longrope:
            room = min(room, self._longrope_threshold - allocation.scheduled - 1)
        return max(0, room)

    def truncate(self, sequence: DecodeSequence, count: int) -> None:
        """Takes back the last tokens that a sequence has decoded."""
        allocation = self.allocations[sequence]
        self.cache.free(np.array([allocation.decoded.pop() for _ in range(count)], np.int64))
        allocation.scheduled -= count

    def free(self, sequence: CachedSequence) -> None:
        if (allocation := self.allocations.pop(sequence, None)) is None:
            return
        own_keys = allocation.keys[len(allocation.prefix.all_slots()) :]
        decoded = np.array(allocation.decoded, np.int64)
        self.cache.free(np.concatenate([own_keys, allocation.choices, decoded]))
        if (source := _source_key(sequence)) is not None:
            self._sources[source].remove(allocation)
            if not self._sources[source]:
                del self._sources[source]
                self.cache.free(allocation.encoder_keys)
        self.prefixes.release(allocation.prefix)
        for line in (*allocation.lines, allocation.encoder_line):
            if line is not None:
                self._table.free_line(line)
        if self.states and allocation.states:
            for slot in allocation.states.slots:
                self.states.cache.free(slot)
        if isinstance(sequence, DecodeSequence):
            sequence.restart()

    def evict_task(self, task: str | None) -> None:
        """Evict a task's unused prefixes, and all of its snapshots of recurrent states."""
        self.prefixes.evict_task(task)
        if self.states:
            self.states.drop_task(task)

    def decode_batches(
        self, groups: Sequence[Sequence[DecodeSequence]], adapters: Mapping[str | None, int]
    ) -> list[DecodeBatch]:
        """Returns a batch for each group, all at once, since the table's growth voids a plan."""
        queries = [[q for x in group for q in self._queries(x, adapters)] for group in groups]
        if entries := [(x.line, x.length - 1, x.slot) for group in queries for x in group]:
            self._table.write(*np.array(entries).T)
        return list(map(self._decode_batch, groups, queries))

    def _queries(
        self, sequence: DecodeSequence, adapters: Mapping[str | None, int]
    ) -> list[_Query]:
        held, ids = self.allocations[sequence], sequence.step_ids
        self._fork(sequence, held)
        slots, each = held.decoded[-len(ids) :], len(ids) // sequence.branches
        lengths = range(held.scheduled - each + 1, held.scheduled + 1)
        encoder = held.encoder_line or 0, len(held.encoder_keys)
        adapter = adapters.get(sequence.request.task, 0)
        return [
            _Query(id_, slot, line, length, held.global_keys, *encoder, adapter)
            for id_, slot, (line, length) in zip(
                ids, slots, product(held.lines, lengths), strict=True
            )
        ]

    def _fork(self, sequence: DecodeSequence, held: Allocation) -> None:
        """Gives each branch its parent's slots. No key is copied."""
        if not held.lines:
            held.lines = [self._table.add_line(held.keys) for _ in range(sequence.branches)]
            if len(held.encoder_keys):
                held.encoder_line = self._table.add_line(held.encoder_keys)
        elif sequence.branches > 1:
            lines = np.array(held.lines)
            self._table.copy(lines, lines[sequence.parents], held.scheduled - 1)

    def _decode_batch(
        self, sequences: Sequence[DecodeSequence], queries: list[_Query]
    ) -> DecodeBatch:
        columns = np.array(queries, np.int64).reshape(-1, len(_Query._fields)).T.copy()
        ids, slots, lines, lengths, global_keys, encoder_lines, encoder_lengths, adapters = columns
        self_plan, cross_plan = self._table.plan(lines, lengths, global_keys), None
        if self._stage.architecture.has_encoder:
            cross_plan = self._table.plan(encoder_lines, encoder_lengths, np.zeros_like(lengths))
        moves = [
            (states.slots[parent], slot)
            for sequence in sequences
            if (states := self.allocations[sequence].states)
            for parent, slot in zip(sequence.parents, states.slots, strict=True)
        ]
        if self.states:
            self.states.fork(moves, self._device)
        cache = self.states.cache if self.states else None
        state_slots = np.array([slot for _, slot in moves], np.int64)
        plans = self_plan, cross_plan
        return DecodeBatch(
            self.cache, ids, slots, adapters, *plans, self._longrope_threshold, cache, state_slots
        )

    def _admit(self, sequence: CachedSequence) -> Allocation | None:
        """Allocate a sequence's whole prefill at once, so that no half-done one waits for room."""
        task, ids = sequence.request.task, sequence.prefill_ids
        if task not in self.prefixes and not self._add_root(task, ids):
            return None
        longest_choice = max(map(len, sequence.request.input.choices.values()), default=1)
        is_longrope = self._is_longrope(len(ids) + longest_choice - 1)
        reusable = self._shareable(ids[: sequence.reusable_tokens], is_longrope=is_longrope)
        prefix = self.prefixes.acquire(task, reusable)
        cached = prefix.all_slots()
        source_key = _source_key(sequence)
        sharing = self._sources.get(source_key, [])
        source_tokens = 0 if sharing else self._source_tokens(sequence)
        counts = len(ids) - len(cached), source_tokens, sequence.choice_tokens
        # With a slot to spare for each running sequence, or this one would be pre-empted at once.
        spare = len(self.allocations) + self._slots_for_beams(sequence)
        fits = self.slots_held + sum(counts) + spare <= self.cache.size
        admitted: tuple[SequenceStates | None, int] | None = None, len(cached)
        if fits and self.states:
            admitted = self.states.admit(prefix, sequence.branches)
        if not fits or admitted is None:
            self.prefixes.release(prefix)
            return None
        states, start = admitted
        keys, source, choices = map(self._allocate, counts)
        keys, source = np.append(cached, keys), sharing[0].encoder_keys if sharing else source
        work = len(choices) + CHUNK * len(sequence.request.input.choices) * (states is not None)
        global_keys = 0 if task is None else self._registry.tasks[task].global_keys
        allocation = Allocation(
            prefix, ids, keys, source, choices, start, is_longrope, states, work, global_keys
        )
        self.allocations[sequence] = allocation
        if source_key is not None:
            allocation.runs_encoder = not sharing
            self._sources.setdefault(source_key, []).append(allocation)
        self.reused_tokens += start
        if sequence.reused_tokens is None:
            sequence.reused_tokens = start
        return allocation

    def _slots_for_beams(self, joining: CachedSequence) -> int:
        """Returns the slots that searches may yet need. A pre-empted one loses all its work."""
        decoded = {joining: 0} | {x: len(held.decoded) for x, held in self.allocations.items()}
        searches = (x for x in decoded if x.branches > 1)
        return sum(x.branches * (x.request.params.max_tokens - 1) - decoded[x] for x in searches)

    def _next_chunk(self, sequence: CachedSequence, allocation: Allocation, budget: int) -> None:
        given, start, end = sequence.request.input, allocation.scheduled, len(allocation.ids)
        if given.encoder_ids is None and not given.attachments:  # those are read in one piece
            end = min(end, start + budget)
        allocation.chunk_start, allocation.scheduled = start, end
        if self.states and allocation.states:
            self.states.plan_chunk(allocation.states, start, end)
        if not allocation.is_prefilled:
            return
        # Later sequences of this very step can use it: each layer writes before it attends.
        known = len(allocation.prefix.all_slots())
        ids = self._shareable(allocation.ids, is_longrope=allocation.is_longrope)
        longer = self.prefixes.extend(
            allocation.prefix, ids[known:], allocation.keys[known : len(ids)]
        )
        allocation.prefix = longer or allocation.prefix

    def _add_root(self, task: str | None, ids: TokenIds) -> bool:
        """Start a task's prefix tree, and write any deep prompt into the KV cache."""
        length = self._deep_tokens(task, ("layers", "decoder"))
        if self.slots_held + length > self.cache.size:
            return False
        slots = self._allocate(length)
        if task is not None and length:
            parts, on_device = self._registry.parts[task], to_device(slots, self._device)
            for layer in self._stage.cached_layers:
                part = parts[layer_name(layer)].to(self._stage.runtime.dtype)
                self.cache.write(layer, on_device, part)
        self.prefixes.add_root(task, ids[:length], slots)
        return True

    def _shareable(self, ids: TokenIds, *, is_longrope: bool) -> TokenIds:
        """Returns the ids under which an input is shared.

        Attachments all have one id, so sharing ends at the first. Sequences past LongRoPE's
        threshold get other ids.
        """
        ids = ids[: np.cumprod(ids != EXTERNAL).sum() if self._shares_prefixes else 0]
        return ids + LONG_ROW if is_longrope else ids

    def _is_longrope(self, length: int) -> bool:
        return self._longrope_threshold is not None and length > self._longrope_threshold

    def _source_tokens(self, sequence: CachedSequence) -> int:
        source, task = sequence.request.input.encoder_ids, sequence.request.task
        return 0 if source is None else len(source) - self._deep_tokens(task, ("layers",))

    def _deep_tokens(self, task: str | None, depths: tuple[str, ...]) -> int:
        spec = None if task is None else self._registry.tasks[task]
        return spec.template.virtual_tokens if spec and spec.depth in depths else 0

    def _allocate(self, count: int) -> Indices:
        cache = self.cache
        while cache.slots_in_use + count > cache.capacity and self.prefixes.evictable_slots:
            self.prefixes.evict_oldest()
        return cache.allocate(count)


def _source_key(sequence: CachedSequence) -> Hashable:
    """Returns what is equal for sequences whose encoder computes the same, or None without one."""
    task, given = sequence.request.task, sequence.request.input
    if given.encoder_ids is None:
        return None
    return task, given.encoder_ids.tobytes(), *(x.digest for x in given.attachments)
