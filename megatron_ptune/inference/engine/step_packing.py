"""From the sequences of a step to the microbatches that go through the stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeGuard

import numpy as np
from torch import Tensor

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.prompt import layer_name
from megatron_ptune.data.rows import TokenIds
from megatron_ptune.inference.engine.cache_manager import Allocation, CachedSequence, CacheManager
from megatron_ptune.inference.engine.sequences import DecodeSequence
from megatron_ptune.model.adapter_bank import HeldAdapters
from megatron_ptune.model.batching.decode_batch import DecodeBatch, with_prefill
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.batching.packing import PackedSequence, Packer, PromptOffsets
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.prompts.prompt_registry import PromptRegistry
from megatron_ptune.model.prompts.prompted_stage import PromptedStage


@dataclass
class Work:
    """One microbatch. Its outputs are those of `drawing`, and then those of `scoring`."""

    decode: DecodeBatch
    """The sequences that decode, if any."""
    drawing: dict[DecodeSequence, int]
    """The sequences that draw tokens, with how many outputs each has."""
    adapters: HeldAdapters
    prefill: Microbatch | None = None
    scoring: dict[CachedSequence, TokenIds] = field(default_factory=dict)
    """The sequences that are scored, with the labels of their outputs."""
    prompts: Parts = field(default_factory=dict)
    """Only of the tasks that it prefills, so a step's cost does not grow with those loaded."""
    logits: Tensor | None = None
    """Those of `drawing`, if a CUDA graph has made them along with the states."""

    @property
    def drawn_rows(self) -> int:
        return sum(self.drawing.values())

    def microbatch(self) -> Microbatch:
        if self.prefill is None:
            return self.decode.microbatch()
        if not len(self.decode):
            return self.prefill
        return with_prefill(self.decode.microbatch(), self.prefill)


class StepPacker:
    """Packs the scheduled sequences of one step into microbatches."""

    def __init__(
        self, model: PromptedStage, registry: PromptRegistry, manager: CacheManager
    ) -> None:
        self._model, self._registry, self._manager = model, registry, manager

    def pack(
        self, sequences: Sequence[CachedSequence], limits: EngineLimits, adapters: HeldAdapters
    ) -> list[Work]:
        parts = self._split(sequences, limits)
        decoding = [[x for x in part if self._is_decoding(x)] for part in parts]
        works = []
        batches = self._manager.decode_batches(decoding, adapters.slots)
        for part, drawing, batch in zip(parts, decoding, batches, strict=True):
            works.append(Work(batch, {x: len(x.step_ids) for x in drawing}, adapters))
            if joining := [x for x in part if not self._is_decoding(x)]:
                self._add_prefill(works[-1], joining)
        return works

    def _is_decoding(self, sequence: CachedSequence) -> TypeGuard[DecodeSequence]:
        return bool(self._manager.allocations[sequence].decoding)

    def _split(
        self, sequences: Sequence[CachedSequence], limits: EngineLimits
    ) -> list[Sequence[CachedSequence]]:
        """Returns the sequences in groups, in order, since one may continue an earlier one."""
        stages, threshold = self._model.world.pipeline.size, limits.pipeline_split_tokens
        if stages == 1:
            return [sequences]
        ends = np.cumsum([self._manager.allocations[x].step_tokens for x in sequences])
        if ends[-1] < threshold:
            return [sequences]
        numbers = (ends - 1) * max(stages, ends[-1] // threshold) // ends[-1]
        bounds = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(sequences)]
        return [sequences[start:end] for start, end in pairwise(bounds)]

    def _add_prefill(self, work: Work, sequences: Sequence[CachedSequence]) -> None:
        tasks, parts = self._registry.select(x.request.task for x in sequences if x.request.task)
        work.prompts = {name: self._uncached(parts[name]) for name in parts}
        offsets = PromptOffsets(tasks.values(), work.adapters.slots)
        manager, conv_history = self._manager, self._model.stage.architecture.conv_history
        states = manager.states.cache if manager.states else None
        packer = Packer(self._model.world.device, offsets, manager.cache, conv_history, states)
        allocations = {x: self._manager.allocations[x] for x in sequences}
        packed = {x: _add_chunk(packer, x, allocation) for x, allocation in allocations.items()}

        ending = [
            x for x in sequences if isinstance(x, DecodeSequence) and allocations[x].is_prefilled
        ]
        for sequence in ending:
            _ask_for_last(packer, packed[sequence])
        for x in sequences:
            if len(labels := x.pack_scored(packer, packed[x], allocations[x].choices)):
                work.scoring[x] = labels
        if not (ending or work.scoring):  # the last layer cannot run without any output
            _ask_for_last(packer, packed[sequences[0]])
        work.drawing |= dict.fromkeys(ending, 1)
        work.prefill = packer.finish()

    def _uncached(self, parts: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: part for name, part in parts.items() if name not in self._cached_names}

    @cached_property
    def _cached_names(self) -> set[str]:
        """The arrays of a deep prompt that the decoder reads from the KV cache."""
        return set(map(layer_name, self._model.stage.cached_layers))


def _add_chunk(packer: Packer, sequence: CachedSequence, allocation: Allocation) -> PackedSequence:
    task, given = sequence.request.task, sequence.request.input
    source, attachments, slots = given.encoder_ids, given.attachments, allocation.encoder_keys
    if source is not None and not allocation.runs_encoder:
        ids, begun = packer.begin(task, None, allocation.ids)
        begun = replace(begun, encoder_keys=slots)
    else:
        own_slots = None if source is None else slots
        ids, begun = packer.begin(task, source, allocation.ids, attachments, own_slots)
    chunk = slice(allocation.chunk_start, allocation.scheduled)
    cached = PackedSequence.cached(allocation.keys[: chunk.start])
    earlier = replace(
        begun, indices=cached.indices, keys=cached.keys, is_longrope=allocation.is_longrope
    )
    states, recurrent = allocation.states, packer.recurrent
    if states and recurrent and states.resumed is not None:
        earlier = replace(earlier, origin=recurrent.resume(states.resumed))
    packed = packer.add_tokens(ids[chunk], earlier, allocation.keys[chunk])
    if states and recurrent:
        for slot, length in states.kept.items():
            recurrent.keep(packed.prefix(length).last_state, slot)
    return packed


def _ask_for_last(packer: Packer, packed: PackedSequence) -> None:
    packer.add_outputs(packed, np.array([len(packed) - 1]))
