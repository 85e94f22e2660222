"""A step's decoding sequences, with a few new tokens each. They need no packing."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from megatron_ptune.kernels.attention.plan import DecodePlan, Indices
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.batching.kv_cache import KVCache, SlotMapping
from megatron_ptune.model.batching.microbatch import (
    LONG_ROW,
    Microbatch,
    MixedPlan,
    Queries,
    TokenRun,
)
from megatron_ptune.model.batching.recurrent_run import RecurrentStep
from megatron_ptune.model.batching.state_cache import StateCache


@dataclass(frozen=True)
class DecodeBatch:
    """The new tokens of the decoding sequences, and the slots that each attends to."""

    cache: KVCache
    ids: Indices
    slots: Indices
    """Where the new tokens' keys and values go."""
    adapters: Indices
    self_plan: DecodePlan
    cross_plan: DecodePlan | None
    longrope_threshold: int | None
    states: StateCache | None
    """If the backbone has recurrent layers."""
    state_slots: Indices

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def token_arrays(self) -> dict[str, Indices]:
        positions = self.self_plan.lengths - 1
        if self.longrope_threshold is not None:
            positions += LONG_ROW * (positions >= self.longrope_threshold)
        arrays = {
            "ids": self.ids,
            "positions": positions,
            "slots": self.slots,
            "adapters": self.adapters,
        }
        if self.states is not None:
            arrays |= dict.fromkeys(("state_sources", "state_targets"), self.state_slots)
        return arrays

    def microbatch(self) -> Microbatch:
        arrays = np.stack(list(self.token_arrays.values()))
        ids, positions, slots, adapters, *state_slots = to_device(arrays, self.self_plan.device)
        queries = Queries(positions, adapters, self.self_plan, self.cross_plan)
        step = None if self.states is None else RecurrentStep(self.states, *state_slots)
        return decode_microbatch(TokenRun(ids, queries), SlotMapping(self.cache, slots), step)


def decode_microbatch(
    run: TokenRun, mapping: SlotMapping, step: RecurrentStep | None
) -> Microbatch:
    """The microbatch of a run of decoding tokens, each of which is an output."""
    everything = torch.arange(len(run.ids), device=run.ids.device)
    no_encoder = replace(mapping, slots=mapping.slots[:0])
    steps = [] if step is None else [step]
    return Microbatch(None, run, everything, run.queries, mapping, no_encoder, recurrent_runs=steps)


def with_prefill(decode: Microbatch, prefill: Microbatch) -> Microbatch:
    """Joins two microbatches, so that one pass reads the weights. The decoding tokens are first."""
    assert decode.decoder_cache is not None
    assert prefill.decoder_cache is not None
    ids = torch.cat([decode.decoder.ids, prefill.decoder.ids])
    outputs = torch.cat([decode.output_indices, prefill.output_indices + len(decode.decoder.ids)])
    slots = torch.cat([decode.decoder_cache.slots, prefill.decoder_cache.slots])
    return replace(
        prefill,
        decoder=TokenRun(ids, _joined(decode.decoder.queries, prefill.decoder.queries)),
        output_indices=outputs,
        output_queries=_joined(decode.output_queries, prefill.output_queries),
        decoder_cache=replace(prefill.decoder_cache, slots=slots),
        recurrent_runs=[*decode.recurrent_runs, *prefill.recurrent_runs],
    )


def _joined(decode: Queries, prefill: Queries) -> Queries:
    count, cross_plan = len(decode.positions), None
    if decode.cross_plan is not None and prefill.cross_plan is not None:
        cross_plan = MixedPlan(decode.cross_plan, prefill.cross_plan, count)
    positions = torch.cat([decode.positions, prefill.positions])
    adapters = torch.cat([decode.adapters, prefill.adapters])
    self_plan = MixedPlan(decode.self_plan, prefill.self_plan, count)
    return Queries(positions, adapters, self_plan, cross_plan)
