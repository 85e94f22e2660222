"""A microbatch padded to a bucket: its arrays on the host, and the static buffers that they fill.

Every array may be padded with zeros. The extra tokens are then computed, but no real token attends
to them, and no loss reads them.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megatron_ptune.kernels.attention.gpu_kernel import GpuKernel, GpuKernels, Metadata, StaticPlan
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan, Indices
from megatron_ptune.kernels.transfer import IndexBuffer
from megatron_ptune.model.batching.decode_batch import DecodeBatch, decode_microbatch, with_prefill
from megatron_ptune.model.batching.kv_cache import KVCache, SlotMapping
from megatron_ptune.model.batching.microbatch import AnyAttentionPlan, Microbatch, Queries, TokenRun
from megatron_ptune.model.batching.recurrent_run import RecurrentStep
from megatron_ptune.model.batching.state_cache import StateCache
from megatron_ptune.model.graphs.buckets import Bucket
from megatron_ptune.model.layers.attention import AttentionUse
from megatron_ptune.model.stage import Stage


class Chosen(NamedTuple):
    """The kernel that takes a plan, with its metadata for that plan."""

    kernel: type[GpuKernel]
    metadata: Metadata


@dataclass(frozen=True)
class AttentionNeeds:
    """How a stage attends. One of its kernels takes any plan."""

    uses: Sequence[AttentionUse]
    kernels: GpuKernels
    with_gradient: bool

    @classmethod
    def of(cls, stage: Stage, *, with_gradient: bool) -> Self:
        return cls(stage.attention_uses, stage.runtime.attention, with_gradient)

    def choose(self, use: AttentionUse, plan: AnyAttentionPlan | None, size: int) -> Chosen:
        """The first kernel that supports the plan, padded to `size` queries."""
        assert isinstance(plan, AttentionPlan | DecodePlan)
        for kernel in self.kernels:
            if metadata := kernel.metadata(plan, use.pattern, size, self.with_gradient):
                return Chosen(kernel, metadata)
        raise AssertionError("no kernel takes this plan")


class PaddedBatch:
    """A batch's arrays for one bucket, named by their run or `AttentionUse`, and their field."""

    def __init__(self, bucket: Bucket, needs: AttentionNeeds) -> None:
        self.bucket, self._needs = bucket, needs
        self.arrays: dict[Hashable, Indices | Tensor] = {}
        self.room: dict[Hashable, int] = {}
        """The size of each array's static buffer."""
        self.limits: dict[Hashable, int] = {}
        self.attention: dict[AttentionUse, Chosen] = {}

    @property
    def routines(self) -> Hashable:
        """What it launches. A graph serves only batches with the same bucket and routines."""
        return tuple((use, x.kernel, x.metadata.variant) for use, x in self.attention.items())

    def add_microbatch(self, batch: Microbatch) -> None:
        outputs = TokenRun(batch.output_indices, batch.output_queries)
        runs = {"encoder": batch.encoder, "decoder": batch.decoder, "outputs": outputs}
        mappings = {"encoder": batch.encoder_cache, "decoder": batch.decoder_cache}
        for name, run in runs.items():
            if run is None:
                continue
            mapping, queries, size = mappings.get(name), run.queries, getattr(self.bucket, name)
            arrays = {
                "ids": run.ids,
                "positions": queries.positions,
                "adapters": queries.adapters,
                "token_types": run.token_types,
            }
            self.add_arrays(name, size, arrays | {"slots": mapping.slots if mapping else None})
            for use in self._needs.uses:
                if use.run == name:
                    plan = queries.cross_plan if use.is_cross else queries.self_plan
                    self._add_attention(use, plan, size)

    def add_decode(self, batch: DecodeBatch) -> None:
        """Add decoding tokens, which go through every decoder layer, and are all outputs."""
        self.add_arrays("decode", self.bucket.drawn, batch.token_arrays)
        uses = (use._replace(run="decode") for use in self._needs.uses if use.run != "encoder")
        for use in dict.fromkeys(uses):
            plan = batch.cross_plan if use.is_cross else batch.self_plan
            self._add_attention(use, plan, self.bucket.drawn)

    def add_arrays(
        self, run: str, size: int, arrays: Mapping[str, Indices | Tensor | None]
    ) -> None:
        """Add a run's arrays, each with room for `size` entries. None stands for zeros."""
        self.room |= {(run, field): size for field in arrays}
        self.arrays |= {(run, field): x for field, x in arrays.items() if x is not None}

    def _add_attention(self, use: AttentionUse, plan: AnyAttentionPlan | None, size: int) -> None:
        _, metadata = self.attention[use] = self._needs.choose(use, plan, size)
        self.arrays |= {(use, field): array for field, array in metadata.arrays.items()}
        self.room |= {(use, field): room for field, room in metadata.room.items()}
        self.limits |= {(use, field): limit for field, limit in metadata.limits.items()}


class StaticBatch:
    """The buffers that a graph reads: fixed in shape and address, and holding each batch in turn.

    They start with `example` in them. `sizes` and `limits` are at least the example's own.
    """

    def __init__(
        self,
        example: PaddedBatch,
        sizes: Mapping[Hashable, int],
        limits: Mapping[Hashable, int],
        device: torch.device,
    ) -> None:
        self._bucket, self.sizes, self._limits = example.bucket, sizes, limits
        self._buffer = IndexBuffer(self.sizes, device)
        self.tensors: Mapping[Hashable, Tensor] = self._buffer.tensors
        self._plans: dict[tuple[str, bool], StaticPlan] = defaultdict(lambda: StaticPlan({}))
        for use, (kernel, metadata) in example.attention.items():
            tensors = {field: self.tensors[use, field] for field in metadata.room}
            own_limits = {field: self._limits[use, field] for field in metadata.limits}
            build = partial(kernel, use.pattern, {**tensors, **metadata.resident}, own_limits)
            self._plans[use.run, use.is_cross].kernels[use.pattern] = build
        self.fill(example)

    def holds(self, batch: PaddedBatch) -> bool:
        fits = all(len(array) <= self.sizes[name] for name, array in batch.arrays.items())
        return fits and all(limit <= self._limits[name] for name, limit in batch.limits.items())

    def fill(self, batch: PaddedBatch) -> None:
        self._buffer.fill(batch.arrays)

    def freeze_states(self) -> None:
        """Until the next `fill`, passes leave recurrent states alone, and so can be repeated."""
        self.tensors["decode", "state_targets"].zero_()

    def microbatch(
        self, cache: KVCache | None = None, states: StateCache | None = None
    ) -> Microbatch:
        """The batch last filled in. Call it within the graph, since it may join tensors."""
        packed = self._packed(cache) if self._bucket.decoder else None
        if not self._bucket.drawn:
            assert packed is not None
            return packed
        mapping = self._slot_mapping("decode", cache)
        assert mapping is not None
        step = None
        if states is not None:
            slots = (self.tensors["decode", name] for name in ("state_sources", "state_targets"))
            step = RecurrentStep(states, *slots)
        decode = decode_microbatch(self._run("decode"), mapping, step)
        return decode if packed is None else with_prefill(decode, packed)

    def _packed(self, cache: KVCache | None) -> Microbatch:
        encoder = self._run("encoder") if self._bucket.encoder else None
        outputs = self._run("outputs")
        caches = self._slot_mapping("decoder", cache), self._slot_mapping("encoder", cache)
        return Microbatch(encoder, self._run("decoder"), outputs.ids, outputs.queries, *caches)

    def _run(self, name: str) -> TokenRun:
        plans = self._plans[name, False], self._plans[name, True]
        queries = Queries(self.tensors[name, "positions"], self.tensors[name, "adapters"], *plans)
        return TokenRun(self.tensors[name, "ids"], queries, self.tensors.get((name, "token_types")))

    def _slot_mapping(self, name: str, cache: KVCache | None) -> SlotMapping | None:
        slots = self.tensors.get((name, "slots"))
        return None if cache is None or slots is None else SlotMapping(cache, slots)
