"""Training through a CUDA graph, for microbatches that a GPU computes faster than Python asks."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.static_batch import (
    Shapes,
    StaticBatch,
    arrays_of,
    count_pairs,
    count_tokens,
)
from megatron_ptune.kernels.cuda_graph import Graph

_HEADROOM = 1.125
# Work is counted in a layer's multiplications. With about this much for each of its processors, a
# GPU takes as long over a layer as the host does to launch it, and a graph's padding is a loss.
_HALF_PRECISION_WORK = 1.5e9
_FLOAT32_WORK = _HALF_PRECISION_WORK / 8
_WORK_PER_PAIR_AND_FEATURE = 8


def most_work(runtime: Runtime) -> float:
    processors = torch.cuda.get_device_properties(runtime.world.device).multi_processor_count
    return processors * (_FLOAT32_WORK if runtime.dtype == torch.float32 else _HALF_PRECISION_WORK)


class CudaGraphRunner:
    """Stands in for a stage that holds the whole backbone, on prompts of unchanging shapes.

    It keeps one graph, a little larger than the largest microbatch so far, and records another
    when that is outgrown. A microbatch that would take it past `work_limit` goes to the stage.
    """

    def __init__(self, stage: Stage, work_limit: float) -> None:
        self._stage, self._work_limit = stage, work_limit
        self._static_batch: StaticBatch | None = None
        self._graph: Graph | None = None

    def __call__(self, batch: Microbatch, prompts: Mapping[str, Tensor]) -> Tensor:
        is_a_probe = not any(map(len, prompts.values()))  # it has no backward pass to record
        tokens = sum(len(run.ids) for run in (batch.source, batch.text) if run is not None)
        # Padded arrays are slow to build for long rows, whose tokens alone may rule a graph out.
        if is_a_probe or self._is_too_large(tokens, pairs=0):
            return self._stage(batch, None, prompts)
        arrays = arrays_of(batch)
        shapes = self._shapes_to_hold({name: tuple(array.shape) for name, array in arrays.items()})
        if self._is_too_large(count_tokens(shapes), count_pairs(shapes)):
            return self._stage(batch, None, prompts)

        if self._static_batch is None or shapes != self._static_batch.shapes:
            self._graph = None  # so that its memory can serve the next
            self._static_batch = StaticBatch(shapes, batch.text.ids.device)
        self._static_batch.fill(arrays)
        flat_prompts = torch.cat([prompt.flatten() for prompt in prompts.values()])
        if self._graph is None:
            prompt_shapes = {name: prompt.shape for name, prompt in prompts.items()}
            run_stage = partial(self._run_stage, self._static_batch, prompt_shapes)
            self._graph = Graph(run_stage, flat_prompts)
        return self._graph(flat_prompts)[: len(batch.output_indices)]

    def _run_stage(
        self, batch: StaticBatch, prompt_shapes: Mapping[str, torch.Size], flat_prompts: Tensor
    ) -> Tensor:
        parts = flat_prompts.split([shape.numel() for shape in prompt_shapes.values()])
        prompts = {
            name: part.view(shape)
            for (name, shape), part in zip(prompt_shapes.items(), parts, strict=True)
        }
        return self._stage(batch.microbatch(), None, prompts)

    def _shapes_to_hold(self, needed: Shapes) -> Shapes:
        """The present shapes if they suffice. Otherwise larger ones, with room to spare."""
        roomy = {name: _with_headroom(shape) for name, shape in needed.items()}
        if self._static_batch is None:
            return roomy
        held = self._static_batch.shapes
        if all(_larger(shape, held[name]) == held[name] for name, shape in needed.items()):
            return held
        return {name: _larger(shape, held[name]) for name, shape in roomy.items()}

    def _is_too_large(self, tokens: int, pairs: int) -> bool:
        architecture = self._stage.architecture
        attention = _WORK_PER_PAIR_AND_FEATURE * pairs * architecture.hidden_size
        return tokens * architecture.layer_parameters(0) + attention > self._work_limit


def _with_headroom(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(_HEADROOM * size) for size in shape)


def _larger(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """In each dimension."""
    return tuple(map(max, first, second))
