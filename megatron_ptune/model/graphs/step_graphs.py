"""The engine's steps through CUDA graphs: decoding, any prefill beside it, and the head."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.model.adapter_bank import HeldAdapters
from megatron_ptune.model.batching.decode_batch import DecodeBatch
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.graphs.buckets import Bucket, Buckets, DecodeSizes
from megatron_ptune.model.graphs.cuda_graph import ForwardGraph, warm_up
from megatron_ptune.model.graphs.padded_batch import AttentionNeeds, PaddedBatch, StaticBatch
from megatron_ptune.model.graphs.pool import GraphPool
from megatron_ptune.model.graphs.recorder import GraphRecorder

# With no activations to keep, a pool is small, and can afford some memory that is not shared.
_MAX_GROWTH = 4


class StepGraphs:
    """Stands in for a stage and its head, with a graph for each size to which steps are padded.

    A pipeline's stages send each other padded states, so one whose graphs have failed still pads.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder, self._stage = recorder, recorder.stage
        self._world = self._stage.runtime.world
        self._needs = AttentionNeeds.of(self._stage, with_gradient=False)
        self._buckets, self._decode_sizes = Buckets(), DecodeSizes()
        self._decoding = GraphPool[ForwardGraph](self._world.device, _MAX_GROWTH)
        self._prefilling = GraphPool[ForwardGraph](self._world.device, _MAX_GROWTH)
        self._logits: dict[int, Tensor] = {}
        """All graphs that draw so many tokens leave their logits in one place."""
        self._memory: tuple[Hashable, Tensor] | None = None
        self._adapter_stack: Hashable = None
        self._prompt_lengths: dict[str, int] = {}
        self._checked: set[Hashable] = set()

    def __call__(
        self,
        decode: DecodeBatch,
        prefill: Microbatch | None,
        drawn: int,
        received: Tensor | None,
        prompts: Mapping[str, Tensor],
        adapters: HeldAdapters,
    ) -> list[Tensor]:
        """The stage's states, and on the last stage the logits of its first `drawn` outputs.

        Both have padding after their real entries. There are no logits if the graph draws nothing.
        """
        if prefill is None and not self._stage.decoder_layers:
            return [self._stage(decode.microbatch(), received, {})]
        self._follow_memory(decode, adapters)
        if prefill is not None:
            prefill, prompts = self._with_padded_prompts(prefill, prompts)
        padded = self._pad(decode, prefill, drawn)
        inputs, shapes = _flattened(prompts)
        inputs += [] if received is None else [received]

        pool = self._decoding if prefill is None else self._prefilling
        variant = tuple(shapes.items()), adapters.stack, adapters.view
        if graph := pool.filled(padded, variant):
            return graph(*inputs)
        batch = pool.new_batch(padded, variant)
        run = partial(self._run_stage, batch, padded.bucket, decode, shapes, adapters)
        if self._recorder.has_failed:
            return run(*inputs)

        # This pass is the step itself, so a capture costs the device no other. But the check below
        # would advance recurrent states a second time, so with those the step comes last.
        if decode.states is not None:
            batch.freeze_states()
        device = self._world.device
        results = [x.clone() for x in warm_up(partial(run, *inputs), device)]
        graph = self._recorder.record(partial(ForwardGraph, run, inputs, pool.neighbour(), device))
        routines = padded.routines, bool(adapters.factors), adapters.view is None
        if graph is not None and routines not in self._checked:
            self._checked.add(routines)
            self._recorder.agrees(graph(*inputs), results)
        if graph is None or self._recorder.has_failed:
            self.clear()
        else:
            self._prefilling.keep_only(self._buckets)
            pool.add(padded, batch, graph, variant)
        if decode.states is None:
            return results
        batch.fill(padded)
        return run(*inputs)

    def clear(self) -> None:
        """Drop the graphs, and their hold on the KV cache."""
        self._decoding.clear()
        self._prefilling.clear()
        self._logits.clear()
        self._memory = None

    def _follow_memory(self, decode: DecodeBatch, adapters: HeldAdapters) -> None:
        """The caches, the slot table and the adapters move as they grow, which voids graphs."""
        if adapters.stack not in (None, self._adapter_stack):
            if self._adapter_stack is not None:
                self.clear()
            self._adapter_stack = adapters.stack
        cache, table = decode.cache, decode.self_plan.device_table
        caches = cache, cache.capacity, decode.states and decode.states.capacity
        if self._memory is None or self._memory[0] != caches or self._memory[1] is not table:
            self.clear()
            self._memory = caches, table

    def _pad(self, decode: DecodeBatch, prefill: Microbatch | None, drawn: int) -> PaddedBatch:
        if prefill is None:
            bucket = Bucket(0, 0, 0, self._decode_sizes.choose(drawn))
        else:
            bucket = self._buckets.choose(Bucket.of(prefill)._replace(drawn=drawn))
        padded = PaddedBatch(bucket, self._needs)
        if bucket.drawn:
            padded.add_decode(decode)
        if prefill is not None:
            padded.add_microbatch(prefill)
            prefilled = bucket.drawn + np.arange(len(prefill.output_indices))
            real = np.append(np.arange(len(decode)), prefilled)
            padded.add_arrays("step", bucket.drawn + bucket.outputs, {"real_outputs": real})
        return padded

    def _with_padded_prompts(
        self, prefill: Microbatch, prompts: Mapping[str, Tensor]
    ) -> tuple[Microbatch, dict[str, Tensor]]:
        """Pads each array to the most tokens that it has had, as steps prefill other tasks."""
        padded, spare_keys, num_keys = {}, 0, 0
        for name, prompt in prompts.items():
            if len(prompt) > self._prompt_lengths.get(name, 0):
                self._prefilling.clear()
                self._prompt_lengths[name] = 1 << (len(prompt) - 1).bit_length()
            spare = self._prompt_lengths.get(name, 0) - len(prompt)
            padded[name] = F.pad(prompt, (0, 0) * (prompt.ndim - 1) + (0, spare))
            if name != EMBEDDINGS:
                spare_keys, num_keys = spare, len(prompt)
        if spare_keys:
            prefill = _with_spare_keys(prefill, num_keys, spare_keys)
        return prefill, padded

    def _run_stage(
        self,
        batch: StaticBatch,
        bucket: Bucket,
        decode: DecodeBatch,
        shapes: Mapping[str, torch.Size],
        adapters: HeldAdapters,
        *inputs: Tensor,
    ) -> list[Tensor]:
        """`inputs` are the prompts, flattened, if there are any, and then what was received."""
        received = None if self._world.is_first_stage else inputs[-1]
        prompts = {**_unflattened(inputs, shapes), **adapters.factors}
        states = self._stage(batch.microbatch(decode.cache, decode.states), received, prompts)
        if not self._world.is_last_stage:
            return [states]
        if bucket.decoder:
            states = states.index_select(0, batch.tensors["step", "real_outputs"])
        if not bucket.drawn:
            return [states]
        logits = self._stage.vocabulary.whole_logits(states[: bucket.drawn])
        if bucket.drawn not in self._logits:  # never in a capture, since a plain pass comes first
            self._logits[bucket.drawn] = logits.new_empty(logits.shape)
        return [states, self._logits[bucket.drawn].copy_(logits)]


def _with_spare_keys(batch: Microbatch, first: int, count: int) -> Microbatch:
    """The encoder finds deep prompts before its own keys, so their padding moves those back."""
    assert batch.encoder is not None
    plan = batch.encoder.queries.self_plan
    assert isinstance(plan, AttentionPlan)
    segments = [replace(x, keys=x.keys + count * (x.keys >= first)) for x in plan.segments]
    queries = replace(batch.encoder.queries, self_plan=AttentionPlan(segments, plan.device))
    return replace(batch, encoder=replace(batch.encoder, queries=queries))


def _flattened(prompts: Mapping[str, Tensor]) -> tuple[list[Tensor], dict[str, torch.Size]]:
    """The prompts as at most one input of a graph, which takes one copy, and their shapes."""
    shapes = {name: prompt.shape for name, prompt in prompts.items() if len(prompt)}
    inputs = [torch.cat([prompts[name].flatten() for name in shapes])] if shapes else []
    return inputs, shapes


def _unflattened(inputs: Sequence[Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """The prompts again, from the first of a graph's inputs."""
    parts = inputs[0].split([shape.numel() for shape in shapes.values()]) if shapes else ()
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
