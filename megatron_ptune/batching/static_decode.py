"""A decoding batch of a fixed size at fixed addresses, which holds any smaller one in turn."""

import math

from megatron_ptune.batching.decode_batch import DecodeBatch, decode_microbatch
from megatron_ptune.batching.kv_cache import SlotMapping
from megatron_ptune.batching.microbatch import Queries, TokenRun
from megatron_ptune.kernels.attention.decode_plan import DecodePlan
from megatron_ptune.kernels.attention.work_lists import (
    ITEM_SIZE,
    Blocking,
    WorkLists,
    list_decode_work,
)
from megatron_ptune.kernels.transfer import IndexBuffer


class StaticDecode:
    """Its padding has no attention to do, and writes its keys where nothing reads them."""

    def __init__(self, example: DecodeBatch, size: int, blocking: Blocking) -> None:
        self._size, self._blocking = size, blocking
        self._cache, self._capacity = example.cache, example.cache.capacity
        self._table = example.self_plan.device_table
        items = ITEM_SIZE * size * math.ceil(blocking.group / blocking.block)
        lists = {"queries": 2 * size, "positions": 2 * size, "own_items": items, "key_items": 0}
        sizes = dict.fromkeys(example.token_arrays, size)
        for kind in _plans(example):
            lists["shared_items"] = items if kind == "self" else 0
            sizes |= {f"{kind}.{name}": length for name, length in lists.items()}
        self._buffer = IndexBuffer(sizes, self._table.device)

        tensors, keys = self._buffer.tensors, self._table.view(-1)
        work = [
            WorkLists(blocking, keys=keys, **{name: tensors[f"{kind}.{name}"] for name in lists})
            for kind in _plans(example)
        ]
        run = TokenRun(tensors["ids"], Queries(tensors["positions"], *work))
        self.microbatch = decode_microbatch(run, SlotMapping(example.cache, tensors["slots"]))

    def addresses_hold_for(self, batch: DecodeBatch) -> bool:
        """Neither the KV cache nor the slot table has grown."""
        is_same_cache = batch.cache is self._cache and batch.cache.capacity == self._capacity
        return is_same_cache and batch.self_plan.device_table is self._table

    def fill(self, batch: DecodeBatch) -> None:
        arrays = batch.token_arrays
        for kind, plan in _plans(batch).items():
            lists = list_decode_work(plan, self._blocking)
            arrays |= {f"{kind}.{name}": array for name, array in lists.items()}
        self._buffer.fill(arrays)


def _plans(batch: DecodeBatch) -> dict[str, DecodePlan]:
    return {"self": batch.self_plan} | ({"cross": batch.cross_plan} if batch.cross_plan else {})
