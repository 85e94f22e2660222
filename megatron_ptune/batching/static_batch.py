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
    AttentionPlan,
    Bucket,
    Indices,
    PaddedPlan,
    Plan,
    bundle_arrays,
)
from megatron_ptune.kernels.transfer import to_device

Arrays = Mapping[str, Indices | Tensor]
Shapes = Mapping[str, tuple[int, ...]]


def arrays_of(batch: Microbatch) -> Arrays:
    """All that a stage reads of it, with each attention plan as one bundle."""
    runs = {"text": batch.text, "outputs": TokenRun(batch.output_indices, batch.output_queries)}
    runs |= {} if batch.source is None else {"source": batch.source}
    arrays: dict[str, Indices | Tensor] = {}
    for name, run in runs.items():
        arrays |= {f"{name}.ids": run.ids, f"{name}.positions": run.queries.positions}
        for kind, plan in (("own", run.queries.self_plan), ("cross", run.queries.cross_plan)):
            if plan is not None:
                arrays |= {f"{name}.{kind}.{key}": x for key, x in _plan_arrays(plan).items()}
    return arrays


def _plan_arrays(plan: Plan) -> dict[str, Indices]:
    assert isinstance(plan, AttentionPlan)
    counts = [len(segment.queries) for segment in plan.segments]
    return bundle_arrays(plan.segments) | {
        "rows": np.repeat(np.arange(len(counts)), counts),
        "columns": np.concatenate([np.arange(count) for count in counts]),
    }


def count_tokens(shapes: Shapes) -> int:
    return sum(shapes[name][0] for name in ("source.ids", "text.ids") if name in shapes)


def count_pairs(shapes: Shapes) -> int:
    """Of queries and keys, in the largest bundle."""
    plans = [name.removesuffix(".keys") for name in shapes if name.endswith(".keys")]
    return max(math.prod(shapes[f"{x}.queries"]) * shapes[f"{x}.keys"][1] for x in plans)


class StaticBatch:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        self._tensors = self._views(self._buffer)

    def fill(self, arrays: Arrays) -> None:
        """What is still on the host goes over in one copy."""
        host = torch.zeros(len(self._buffer), dtype=torch.int64)
        for name, view in self._views(host).items():
            if isinstance(array := arrays[name], np.ndarray):
                view.numpy()[tuple(map(slice, array.shape))] = array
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
        queries = Queries(self._tensors[f"{name}.positions"], self._plan(f"{name}.own"), cross)
        return TokenRun(self._tensors[f"{name}.ids"], queries)

    def _plan(self, name: str) -> PaddedPlan:
        bundle = Bucket(*(self._tensors[f"{name}.{field.name}"] for field in fields(Bucket)))
        rows, columns = self._tensors[f"{name}.rows"], self._tensors[f"{name}.columns"]
        return PaddedPlan([bundle], rows * bundle.queries.shape[1] + columns)

    def _views(self, buffer: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), buffer.split(self._sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}
