"""Training a stage through CUDA graphs: one for each bucket of microbatch sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_ptune.backbones.fused_choice import works_on_all
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.buckets import Bucket, Buckets
from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.static_batch import IndexArrays, StaticBatch, arrays_of, sizes_for
from megatron_ptune.kernels.attention.work_lists import Blocking
from megatron_ptune.kernels.cuda_graph import Graph, warm_up
from megatron_ptune.kernels.trial import outcome, require_agreement

# A replay sums shared keys' gradients in another order, and half precision magnifies that.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class _Recording:
    batch: StaticBatch
    graph: Graph


_Pool = dict[Bucket, _Recording]
"""Graphs that share their memory, and so serve one microbatch at a time between them."""


class CudaGraphRunner:
    """Stands in for a stage, on prompts of unchanging shapes.

    A pipeline's stages send each other padded states, so one whose graphs have failed still pads.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, self._world = stage, stage.runtime.world
        mixer = stage.architecture.first_attention.per_rank(stage.runtime.world.tensor.size)
        self._blocking = Blocking.of(mixer, stage.runtime.dtype)
        self._buckets = Buckets()
        self._pools: list[_Pool] = []
        self._is_checked = False
        self.has_failed = False

    def __call__(
        self, batch: Microbatch, received: Tensor | None, prompts: Mapping[str, Tensor]
    ) -> Tensor:
        bucket = self._buckets.choose(Bucket.of(batch))
        arrays = arrays_of(batch, bucket, self._blocking)
        states = self._run_padded(bucket, arrays, received, prompts)
        return states[: len(batch.output_indices)] if self._world.is_last_stage else states

    def _run_padded(
        self,
        bucket: Bucket,
        arrays: IndexArrays,
        received: Tensor | None,
        prompts: Mapping[str, Tensor],
    ) -> Tensor:
        shapes = {name: prompt.shape for name, prompt in prompts.items() if len(prompt)}
        inputs = [torch.cat([prompts[name].flatten() for name in shapes])] if shapes else []
        inputs += [] if received is None else [received]
        pool = self._idle_pool()
        if bucket in pool and pool[bucket].batch.holds(arrays):
            pool[bucket].batch.fill(arrays)
            return pool[bucket].graph(*inputs)

        outgrown = pool.pop(bucket).batch.sizes if bucket in pool else {}
        batch = StaticBatch(sizes_for(bucket, arrays, outgrown), self._blocking, self._world.device)
        batch.fill(arrays)
        run_stage = partial(self._run_stage, batch.microbatch(), shapes)
        if self.has_failed or not inputs:  # a linear probe has no backward pass to record
            return run_stage(*inputs)
        # A graph that is larger than the others could not reuse their blocks of memory.
        if all(sum(bucket) > sum(other) for other in pool):
            pool.clear()
        graph = self._record(run_stage, inputs, next((x.graph for x in pool.values()), None))
        if graph is None:
            self.has_failed, self._pools = True, []
            pool.clear()
            return run_stage(*inputs)
        pool[bucket] = _Recording(batch, graph)
        return graph(*inputs)

    def _idle_pool(self) -> _Pool:
        """A pipeline has several microbatches in flight, and so as many pools."""
        for pool in self._pools:
            if not any(recording.graph.awaits_backward for recording in pool.values()):
                return pool
        self._pools.append({})
        return self._pools[-1]

    def _record(
        self, run_stage: Callable[..., Tensor], inputs: Sequence[Tensor], neighbour: Graph | None
    ) -> Graph | None:
        """None if it fails on any TP rank. The first graph must give what the stage itself does."""
        works = partial(works_on_all, self._world.tensor, "cuda_graphs")
        expected = None
        if not self._is_checked:
            expected = warm_up(partial(outcome, run_stage, *inputs), self._world.device)
            self._is_checked = True
        graphs: list[Graph] = []
        if not works(lambda: graphs.append(Graph(run_stage, inputs, neighbour))):
            return None
        if expected is not None:
            found = outcome(graphs[0], *inputs)
            if not works(partial(require_agreement, "a replay", found, expected, _TOLERANCE)):
                return None
        return graphs[0]

    def _run_stage(
        self, batch: Microbatch, shapes: Mapping[str, torch.Size], *inputs: Tensor
    ) -> Tensor:
        """`inputs` are the prompts, flattened, if there are any, and then what was received."""
        parts = inputs[0].split([shape.numel() for shape in shapes.values()]) if shapes else ()
        prompts = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return self._stage(batch, None if self._world.is_first_stage else inputs[-1], prompts)
