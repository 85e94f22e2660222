"""A microbatch of fixed shapes at fixed addresses, which holds any smaller one in turn.

Every array of a microbatch may be padded with zeros. The extra tokens are then computed, but no
real token attends to them, and no loss reads them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_ptune.batching.buckets import Bucket
from megatron_ptune.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.kernels.attention.plan import AttentionPlan, Indices
from megatron_ptune.kernels.attention.work_lists import ITEM_SIZE, Blocking, WorkLists, list_work
from megatron_ptune.kernels.transfer import IndexBuffer

IndexArrays = Mapping[str, Indices | Tensor]

_TOKEN_ARRAYS = ("ids", "positions", "token_types")
_SPARE_ITEMS = 32


def arrays_of(batch: Microbatch, bucket: Bucket, blocking: Blocking) -> IndexArrays:
    """All that a stage reads of it, with work lists that cover the bucket's padding too."""
    outputs = TokenRun(batch.output_indices, batch.output_queries)
    arrays: dict[str, Indices | Tensor] = {}
    for name, run in {"source": batch.source, "text": batch.text, "outputs": outputs}.items():
        if run is None:
            continue
        arrays |= {f"{name}.ids": run.ids, f"{name}.positions": run.queries.positions}
        if run.token_types is not None:
            arrays[f"{name}.token_types"] = run.token_types
        for kind, plan in {"self": run.queries.self_plan, "cross": run.queries.cross_plan}.items():
            if isinstance(plan, AttentionPlan):
                lists = list_work(plan, blocking, getattr(bucket, name))
                arrays |= {f"{name}.{kind}.{field}": array for field, array in lists.items()}
    return arrays


def sizes_for(bucket: Bucket, arrays: IndexArrays, outgrown: Mapping[str, int]) -> dict[str, int]:
    """The bucket's tokens exactly, and work lists with room for more than these."""
    sizes = {name: max(_with_headroom(len(x)), outgrown.get(name, 0)) for name, x in arrays.items()}
    for name, size in bucket._asdict().items():
        sizes |= {f"{name}.{field}": size for field in _TOKEN_ARRAYS}
    return sizes


class StaticBatch:
    def __init__(self, sizes: Mapping[str, int], blocking: Blocking, device: torch.device) -> None:
        self.sizes = sizes
        self._buffer, self._blocking = IndexBuffer(sizes, device), blocking
        self._tensors = self._buffer.tensors

    def holds(self, arrays: IndexArrays) -> bool:
        return all(len(array) <= self.sizes[name] for name, array in arrays.items())

    def fill(self, arrays: IndexArrays) -> None:
        self._buffer.fill(arrays)

    def microbatch(self) -> Microbatch:
        """Views of the fixed tensors, and so whatever was last filled in."""
        source = self._run("source") if self.sizes["source.ids"] else None
        outputs = self._run("outputs")
        return Microbatch(source, self._run("text"), outputs.ids, outputs.queries)

    def _run(self, name: str) -> TokenRun:
        ids, positions, token_types = (self._tensors[f"{name}.{field}"] for field in _TOKEN_ARRAYS)
        cross = self._work(f"{name}.cross.") if f"{name}.cross.keys" in self._tensors else None
        return TokenRun(ids, Queries(positions, self._work(f"{name}.self."), cross), token_types)

    def _work(self, prefix: str) -> WorkLists:
        lists = {
            k.removeprefix(prefix): x for k, x in self._tensors.items() if k.startswith(prefix)
        }
        return WorkLists(self._blocking, **lists)


def _with_headroom(size: int) -> int:
    """In whole items. A list that is empty stays so, which saves its launches."""
    return size and ITEM_SIZE * (3 * size // (2 * ITEM_SIZE) + _SPARE_ITEMS)
