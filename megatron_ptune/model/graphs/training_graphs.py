"""Training a stage through CUDA graphs: one for each bucket of microbatch sizes."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from megatron_ptune.kernels.agreement import outcome
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.graphs.buckets import Bucket, Buckets
from megatron_ptune.model.graphs.cuda_graph import Graph, warm_up
from megatron_ptune.model.graphs.padded_batch import AttentionNeeds, PaddedBatch, StaticBatch
from megatron_ptune.model.graphs.pool import GraphPool
from megatron_ptune.model.graphs.recorder import GraphRecorder

_Forward = Callable[[Microbatch, Tensor | None, Sequence[Tensor]], Tensor]
"""A stage's pass over a microbatch, given what it received and its prompts' tensors."""


class CudaGraphRunner:
    """Stands in for a stage, on prompts of unchanging shapes.

    A pipeline's stages send each other padded states, so one whose graphs have failed still pads.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder, self._world = recorder, recorder.stage.runtime.world
        self._needs = AttentionNeeds.of(recorder.stage, with_gradient=True)
        self._buckets = Buckets()
        self._pools: list[GraphPool[Graph]] = []
        self._is_checked = False

    def pad(self, batch: Microbatch) -> PaddedBatch:
        """The host's part of a call, which can be done while the device is busy."""
        padded = PaddedBatch(self._buckets.choose(Bucket.of(batch)), self._needs)
        padded.add_microbatch(batch)
        return padded

    def __call__(
        self, forward: _Forward, padded: PaddedBatch, received: Tensor | None, *prompts: Tensor
    ) -> Tensor:
        """What `forward` gives, with the padding. It must do the same work in every call."""
        inputs = [*prompts, *([] if received is None else [received])]
        if self._recorder.has_failed:  # as it may have in validation
            self._pools.clear()
        pool = self._idle_pool()
        if graph := pool.filled(padded):
            return graph(*inputs)

        batch = pool.new_batch(padded)
        run_stage = partial(self._run_stage, forward, batch)
        if self._recorder.has_failed or not inputs:  # a linear probe has no backward pass to record
            return run_stage(*inputs)
        graph = self._record(run_stage, inputs, pool.neighbour())
        if graph is None:
            self._pools.clear()
            pool.clear()
            return run_stage(*inputs)
        pool.keep_only(self._buckets)
        pool.add(padded, batch, graph)
        return graph(*inputs)

    def _idle_pool(self) -> GraphPool[Graph]:
        """A pipeline has several microbatches in flight, and so as many pools."""
        for pool in self._pools:
            if not any(graph.awaits_backward for graph in pool.graphs):
                return pool
        self._pools.append(GraphPool(self._world.device))
        return self._pools[-1]

    def _record(
        self, run_stage: Callable[..., Tensor], inputs: Sequence[Tensor], neighbour: Graph | None
    ) -> Graph | None:
        """Records a graph, or None if any TP rank fails. The first must match the stage."""
        expected = None
        if not self._is_checked:
            expected = warm_up(partial(outcome, run_stage, *inputs), self._world.device)
            self._is_checked = True
        graph = self._recorder.record(partial(Graph, run_stage, inputs, neighbour))
        if graph is None or expected is None:
            return graph
        return graph if self._recorder.agrees(outcome(graph, *inputs), expected) else None

    def _run_stage(self, forward: _Forward, batch: StaticBatch, *inputs: Tensor) -> Tensor:
        """`inputs` are the prompts' tensors, and then what was received."""
        if self._world.is_first_stage:
            return forward(batch.microbatch(), None, inputs)
        return forward(batch.microbatch(), inputs[-1], inputs[:-1])
