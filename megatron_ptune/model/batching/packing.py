"""From sequences to a microbatch: one flat run of tokens, with shared prefixes kept once."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.rows import EXTERNAL, InputSequence, TokenIds
from megatron_ptune.kernels.attention.plan import AttentionPlan, Indices, Segment
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.batching.kv_cache import KVCache, SlotMapping
from megatron_ptune.model.batching.microbatch import LONG_ROW, Microbatch, Queries, TokenRun
from megatron_ptune.model.batching.recurrent_run import ZERO_STATE, RecurrentRunBuilder
from megatron_ptune.model.batching.state_cache import StateCache
from megatron_ptune.utils.prefixes import common_length, sorted_by_start

NO_KEYS: Indices = np.empty(0, np.int64)

# To share less would save less than it costs: a row's attention then needs a mask.
_MIN_SHARED, _MIN_SHARE = 4, 1 / 16


@dataclass(frozen=True)
class PackedSequence:
    """A sequence of a microbatch, from its position 0."""

    indices: Indices
    """Where each token is in the run; -1 for one that an earlier step computed."""
    keys: Indices
    """Where attention finds each token: its index, or with a KV cache its slot."""
    encoder_keys: Indices | None = None
    """The keys of the encoder's tokens that it attends to."""
    is_longrope: bool = False
    """Whether it has LongRoPE's rotation for long rows. See `LONG_ROW`."""
    origin: int = ZERO_STATE
    """The recurrent state after the tokens that are not in this run."""
    global_keys: int = 0
    adapter: int = 0
    """Its task's place among the stacked adapters."""

    def __len__(self) -> int:
        return len(self.keys)

    def prefix(self, length: int) -> "PackedSequence":
        return replace(self, indices=self.indices[:length], keys=self.keys[:length])

    @property
    def last_state(self) -> int:
        ends_in_run = len(self) and self.indices[-1] >= 0
        return int(self.indices[-1]) if ends_in_run else self.origin

    @staticmethod
    def cached(keys: Indices = NO_KEYS, encoder_keys: Indices | None = None) -> "PackedSequence":
        return PackedSequence(np.full(len(keys), -1), keys, encoder_keys)


class PromptOffsets:
    """Where each task is among the stacked shallow prompts, deep prompts and adapters."""

    def __init__(
        self, tasks: Collection[TaskSpec] = (), adapters: Mapping[str | None, int] | None = None
    ) -> None:
        """Without the places of their `adapters`, those are stacked in the order of the tasks."""
        if adapters is None:
            adapters = {x.name: n for n, x in enumerate(x for x in tasks if x.has_adapter)}
        self.adapters = adapters
        self.offsets: dict[str | None, int] = {}
        self.deep_tasks: dict[str | None, int] = {}
        """The tasks with deep prompts, and their places among the stacked first states."""
        self.global_keys: dict[str | None, int] = {}
        self.shallow_tokens = 0
        self.deep_tokens = 0
        """The deep prompts' total length. Without a KV cache they come before all other keys."""
        for task in tasks:
            if task.depth == "input":
                self.offsets[task.name] = self.shallow_tokens
                self.shallow_tokens += task.template.virtual_tokens
            elif task.depth is not None:
                self.deep_tasks[task.name] = len(self.deep_tasks)
                self.global_keys[task.name] = task.global_keys
                self.offsets[task.name] = self.deep_tokens
                self.deep_tokens += task.template.virtual_tokens


class Packer:
    """Builds one microbatch. With a `cache`, every token that is added comes with its slot."""

    def __init__(
        self,
        device: torch.device,
        prompts: PromptOffsets,
        cache: KVCache | None = None,
        conv_history: int | None = None,
        states: StateCache | None = None,
    ) -> None:
        self.recurrent = None
        if conv_history is not None:
            self.recurrent = RecurrentRunBuilder(conv_history, len(prompts.deep_tasks), states)
        self._device, self._prompts, self._cache = device, prompts, cache
        self._encoder, self._decoder, self._outputs = _RunBuilder(), _RunBuilder(), _RunBuilder()
        self._encoder_slots, self._decoder_slots = [NO_KEYS], [NO_KEYS]
        self._attachments: list[tuple[str, Attachment]] = []
        self._stacked_tokens = prompts.shallow_tokens

    def begin(
        self,
        task: str | None,
        encoder_ids: TokenIds | None,
        decoder_ids: TokenIds,
        attachments: Sequence[Attachment] = (),
        encoder_slots: Indices | None = None,
    ) -> tuple[TokenIds, PackedSequence]:
        """Add any encoder's input. Returns the decoder's ids, and any deep prompt before them."""
        self._attachments += ((task or "", attachment) for attachment in attachments)
        decoder_ids, deep_keys = self._renumber(task, decoder_ids)
        encoder_keys = None if encoder_ids is None else self._add_to_encoder(task, encoder_ids)
        if encoder_slots is not None:
            encoder_keys = encoder_slots
            self._encoder_slots.append(encoder_slots)
        origin = ZERO_STATE - 1 - self._prompts.deep_tasks.get(task, -1)
        begun = PackedSequence.cached(deep_keys, encoder_keys)
        return decoder_ids, self._of_task(task, replace(begun, origin=origin))

    def add_tokens(
        self, ids: TokenIds, after: PackedSequence, slots: Indices | None = None
    ) -> PackedSequence:
        """Add tokens that continue a sequence in the decoder. Returns the longer sequence."""
        indices = self._decoder.next_indices(len(ids))
        if self.recurrent is not None:
            start = self._decoder.length
            self.recurrent.add(range(start, start + len(ids)), after.last_state)
        if slots is None:
            keys = indices + self._prompts.deep_tokens
        else:
            keys = slots
            self._decoder_slots.append(keys)
        whole = replace(
            after, indices=np.append(after.indices, indices), keys=np.append(after.keys, keys)
        )
        positions = np.arange(len(after), len(whole))
        self._decoder.add(ids, positions, whole)
        return whole

    def add_outputs(self, sequence: PackedSequence, positions: Indices) -> None:
        """Ask for final states. Only these go through the rest of the last layer, and the head."""
        self._outputs.add(sequence.indices[positions], positions, sequence)

    def mark_second_type(self, indices: Indices) -> None:
        self._decoder.second_type.append(indices)

    def finish(self) -> Microbatch:
        device = self._device
        outputs = self._outputs.finish(device)
        return Microbatch(
            self._encoder.finish(device) if self._encoder.length else None,
            self._decoder.finish(device),
            outputs.ids,
            outputs.queries,
            self._slot_mapping(self._decoder_slots),
            self._slot_mapping(self._encoder_slots),
            self._attachments,
            recurrent_runs=() if self.recurrent is None else [self.recurrent.finish(device)],
        )

    def _of_task(self, task: str | None, sequence: PackedSequence) -> PackedSequence:
        global_keys = self._prompts.global_keys.get(task, 0)
        adapter = self._prompts.adapters.get(task, 0)
        return replace(sequence, global_keys=global_keys, adapter=adapter)

    def _renumber(self, task: str | None, ids: TokenIds) -> tuple[TokenIds, Indices]:
        """The ids as places in the stacked prompts, and the keys of any deep prompt in them."""
        ids = ids.copy()
        is_external = ids == EXTERNAL
        is_virtual = (ids < 0) & ~is_external
        ids[is_virtual] -= self._prompts.offsets.get(task, 0)
        # External embeddings are stacked after the shallow prompts.
        external_places = self._stacked_tokens + np.arange(is_external.sum())
        ids[is_external] = ~external_places
        self._stacked_tokens += len(external_places)
        if task not in self._prompts.deep_tasks:
            return ids, NO_KEYS
        return ids, (~ids[is_virtual]).astype(np.int64)

    def _add_to_encoder(self, task: str | None, ids: TokenIds) -> Indices:
        """Returns the keys by which cross-attention finds these tokens, without a cache."""
        ids, deep_keys = self._renumber(task, ids)
        start = len(deep_keys)
        indices = self._encoder.next_indices(len(ids) - start)
        keys = np.append(deep_keys, indices + self._prompts.deep_tokens)
        row = self._of_task(task, PackedSequence.cached(keys))
        self._encoder.add(ids[start:], np.arange(start, len(ids)), row)
        return indices

    def _slot_mapping(self, slots: list[Indices]) -> SlotMapping | None:
        if self._cache is None:
            return None
        return SlotMapping(self._cache, _joined(slots, self._device))


def pack_sequences(
    sequences: Sequence[InputSequence],
    prompts: PromptOffsets,
    device: torch.device,
    *,
    share_prefix: bool,
    longrope_threshold: int | None = None,
    conv_history: int | None = None,
    keeps_states: bool = False,
) -> Microbatch:
    """Packs whole sequences into one microbatch.

    With `share_prefix`, what any of a task's sequences start with is computed once.

    With `keeps_states`, recurrent layers give their state at each sequence's end.
    """
    packer = Packer(device, prompts, conv_history=conv_history)
    begun: list[tuple[TokenIds, PackedSequence]] = []
    for x in sequences:
        source = None if x.shares_encoder else x.encoder_ids
        ids, start = packer.begin(x.task, source, x.decoder_ids, x.attachments)
        begun.append((ids, begun[-1][1] if x.shares_encoder else start))
    if longrope_threshold is not None:
        begun = [(ids, replace(x, is_longrope=len(ids) > longrope_threshold)) for ids, x in begun]

    trees = defaultdict(list)
    for number, (sequence, (_, start)) in enumerate(zip(sequences, begun, strict=True)):
        trees[(sequence.task, start.is_longrope) if share_prefix else number].append(number)
    by_number: dict[int, PackedSequence] = {}
    for numbers in trees.values():
        members = _add_tree(packer, [begun[number][0] for number in numbers], begun[numbers[0]][1])
        by_number.update(zip(numbers, members, strict=True))

    for number, sequence in enumerate(sequences):
        packed = by_number[number]
        packer.add_outputs(packed, sequence.outputs)
        if keeps_states and packer.recurrent is not None:
            packer.recurrent.keep(packed.last_state, number)
        if sequence.second_start:
            packer.mark_second_type(packed.indices[sequence.second_start :])
    return packer.finish()


def _add_tree(packer: Packer, ids: list[TokenIds], start: PackedSequence) -> list[PackedSequence]:
    """Adds sequences after the same deep prompt, each from where it parts from an earlier one."""
    if len(ids) == 1:
        return [packer.add_tokens(ids[0][len(start) :], start)]
    previous = root = packer.add_tokens(ids[0][len(start) : common_length(ids)], start)
    packed = [root] * len(ids)
    for number, shared in zip(*sorted_by_start(ids), strict=True):
        if shared - len(root) < max(_MIN_SHARED, _MIN_SHARE * (len(ids[number]) - shared)):
            shared = len(root)
        packed[number] = previous = packer.add_tokens(ids[number][shared:], previous.prefix(shared))
    return packed


class _RunBuilder:
    def __init__(self) -> None:
        self.length = 0
        self.second_type: list[Indices] = []
        self._ids: list[Indices | TokenIds] = []
        self._positions: list[Indices] = []
        self._adapters: list[Indices] = []
        self._self_segments: list[Segment] = []
        self._cross_segments: list[Segment] = []

    def next_indices(self, count: int) -> Indices:
        return np.arange(self.length, self.length + count)

    def add(self, ids: Indices | TokenIds, positions: Indices, row: PackedSequence) -> None:
        indices = self.next_indices(len(ids))
        self.length += len(ids)
        self._ids.append(ids)
        self._positions.append(positions + LONG_ROW if row.is_longrope else positions)
        self._adapters.append(np.full(len(ids), row.adapter))
        self._self_segments.append(Segment(indices, positions, row.keys, row.global_keys))
        if row.encoder_keys is not None:
            self._cross_segments.append(Segment(indices, positions, row.encoder_keys))

    def finish(self, device: torch.device) -> TokenRun:
        queries = Queries(
            _joined(self._positions, device),
            _joined(self._adapters, device),
            AttentionPlan(self._self_segments, device),
            AttentionPlan(self._cross_segments, device) if self._cross_segments else None,
        )
        if not self.second_type:
            return TokenRun(_joined(self._ids, device), queries)
        token_types = np.zeros(self.length, np.int64)
        token_types[np.concatenate(self.second_type)] = 1
        return TokenRun(_joined(self._ids, device), queries, to_device(token_types, device))


def _joined(arrays: Sequence[Indices | TokenIds], device: torch.device) -> Tensor:
    return to_device(np.concatenate(arrays, dtype=np.int64), device)
