"""Decoding through CUDA graphs: one for each size to which batches are padded."""

import math

import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.backbones.fused_choice import works_on_all
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.decode_batch import DecodeBatch
from megatron_ptune.batching.static_decode import StaticDecode
from megatron_ptune.kernels.attention.work_lists import Blocking
from megatron_ptune.kernels.cuda_graph import ForwardGraph, warm_up
from megatron_ptune.kernels.trial import require_agreement

_SIZE_STEP = 16
_TOLERANCE = 0.1  # padding may change a matmul's routine, and half precision magnifies that


class DecodeGraphs:
    """Stands in for a stage, in a step that prefills nothing."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._world = stage, stage.runtime.world
        mixer = stage.architecture.first_attention.per_rank(self._world.tensor.size)
        self._blocking = Blocking.of(mixer, stage.runtime.dtype)
        self._graphs: dict[int, tuple[StaticDecode, ForwardGraph]] = {}
        self.has_failed = False

    def __call__(self, batch: DecodeBatch, received: Tensor | None) -> Tensor:
        if self.has_failed or not self._stage.decoder_layers:
            return self._stage(batch.microbatch(), received, {})
        if not all(static.addresses_hold_for(batch) for static, _ in self._graphs.values()):
            self.clear()
        size = padded_size(len(batch))
        if size not in self._graphs:
            return self._record(size, batch, received)
        return self._replay(size, batch, received)

    def clear(self) -> None:
        self._graphs.clear()

    def _replay(self, size: int, batch: DecodeBatch, received: Tensor | None) -> Tensor:
        static, graph = self._graphs[size]
        static.fill(batch)
        return graph(*self._inputs(size, received))[: len(batch)]

    def _record(self, size: int, batch: DecodeBatch, received: Tensor | None) -> Tensor:
        """The step runs plainly first, which grows the cache and gives the graph its check."""
        device, inputs = self._world.device, self._inputs(size, received)
        expected = self._stage(batch.microbatch(), received, {})
        static = StaticDecode(batch, size, self._blocking)
        static.fill(batch)

        def run(*given: Tensor) -> Tensor:
            return self._stage(static.microbatch, given[0] if given else None, {})

        def record() -> None:
            neighbour = next((graph for _, graph in self._graphs.values()), None)
            self._graphs[size] = static, ForwardGraph(run, inputs, neighbour, device)

        def check() -> None:
            found = self._replay(size, batch, received)
            require_agreement("a replay", [found.nan_to_num()], [expected.nan_to_num()], _TOLERANCE)

        warm_up(lambda: [run(*inputs)], device)
        if not all(works_on_all(self._world.tensor, "cuda_graphs", x) for x in (record, check)):
            self.has_failed = True
            self.clear()
        return expected

    def _inputs(self, size: int, received: Tensor | None) -> list[Tensor]:
        """A stage that starts the decoder embeds the tokens itself."""
        if received is None or self._stage.starts_decoder:
            return []
        return [F.pad(received, (0, 0, 0, size - len(received)))]


def padded_size(count: int) -> int:
    if count <= _SIZE_STEP:
        return 1 << (count - 1).bit_length()
    return _SIZE_STEP * math.ceil(count / _SIZE_STEP)
