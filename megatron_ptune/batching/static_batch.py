"""A microbatch of fixed shapes at fixed addresses, which holds any smaller one in turn.

Every array of a microbatch may be padded with zeros. The extra tokens are then computed, but no
real token attends to them, and no loss reads them.
"""

import math
from collections.abc import Mapping
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.kernels.padded_attention import (
    AnyAttentionPlan,
    AttentionPlan,
    Bucket,
    Indices,
    PaddedPlan,
    bucket_arrays,
)
from megatron_ptune.kernels.transfer import to_device

IndexArrays = Mapping[str, Indices | Tensor]
Shapes = Mapping[str, tuple[int, ...]]


def arrays_of(batch: Microbatch) -> IndexArrays:
    """All that a stage reads of it, with each attention plan as one bucket."""
    runs = {"text": batch.text, "outputs": TokenRun(batch.output_indices, batch.output_queries)}
    if batch.source is not None:
        runs["source"] = batch.source
    arrays: dict[str, Indices | Tensor] = {}
    for name, run in runs.items():
        arrays[f"{name}.ids"] = run.ids
        arrays[f"{name}.positions"] = run.queries.positions
        # Always there, since a graph that was recorded without them could not take a pair.
        first_type = np.zeros(len(run.ids), np.int64)
        arrays[f"{name}.token_types"] = first_type if run.token_types is None else run.token_types
        arrays |= _plan_arrays(f"{name}.self", run.queries.self_plan)
        if run.queries.cross_plan is not None:
            arrays |= _plan_arrays(f"{name}.cross", run.queries.cross_plan)
    return arrays


def _plan_arrays(name: str, plan: AnyAttentionPlan) -> dict[str, Indices]:
    assert isinstance(plan, AttentionPlan)
    arrays = bucket_arrays(plan.segments)
    # A query's place depends on the static bucket's width, so it is kept as a row and a column.
    counts = [len(segment.queries) for segment in plan.segments]
    arrays["rows"] = np.repeat(np.arange(len(counts)), counts)
    arrays["columns"] = np.concatenate([np.arange(count) for count in counts])
    return {f"{name}.{field}": array for field, array in arrays.items()}


def count_tokens(shapes: Shapes) -> int:
    return sum(shapes[name][0] for name in ("source.ids", "text.ids") if name in shapes)


def count_pairs(shapes: Shapes) -> int:
    """Of queries and keys, in the largest bucket."""
    plans = [name.removesuffix(".keys") for name in shapes if name.endswith(".keys")]
    return max(math.prod(shapes[f"{plan}.queries"]) * shapes[f"{plan}.keys"][1] for plan in plans)


class StaticBatch:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        self._tensors = self._views(self._buffer)

    def fill(self, arrays: IndexArrays) -> None:
        """What is still on the host goes over in one copy."""
        host = torch.zeros(len(self._buffer), dtype=torch.int64)
        for name, view in self._views(host).items():
            array = arrays[name]
            if isinstance(array, np.ndarray):
                corner = tuple(slice(size) for size in array.shape)
                view.numpy()[corner] = array
        self._buffer.copy_(to_device(host.numpy(), self._buffer.device))
        for name, array in arrays.items():
            if isinstance(array, Tensor):
                self._tensors[name][: len(array)] = array

    def microbatch(self) -> Microbatch:
        """Made of work on the device alone, so a graph that records this call can repeat it."""
        source = self._run("source") if "source.ids" in self.shapes else None
        outputs = self._run("outputs")
        return Microbatch(source, self._run("text"), outputs.ids, outputs.queries)

    def _run(self, name: str) -> TokenRun:
        cross = self._plan(f"{name}.cross") if f"{name}.cross.keys" in self.shapes else None
        queries = Queries(self._tensors[f"{name}.positions"], self._plan(f"{name}.self"), cross)
        return TokenRun(self._tensors[f"{name}.ids"], queries, self._tensors[f"{name}.token_types"])

    def _plan(self, name: str) -> PaddedPlan:
        bucket = Bucket(*(self._tensors[f"{name}.{field.name}"] for field in fields(Bucket)))
        rows, columns = self._tensors[f"{name}.rows"], self._tensors[f"{name}.columns"]
        return PaddedPlan([bucket], rows * bucket.queries.shape[1] + columns)

    def _views(self, buffer: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), buffer.split(self._sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}
