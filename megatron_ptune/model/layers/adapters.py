"""The adapters of one microbatch, through which a stage's linears multiply."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.low_rank import Routing, Update, adapted_matmul
from megatron_ptune.model.batching.microbatch import Microbatch, Queries
from megatron_ptune.model.layers.adapter_sites import RunName, Site


def queries_of(batch: Microbatch, run: RunName) -> Queries:
    """Returns the tokens of one of a microbatch's runs."""
    if run == "outputs":
        return batch.output_queries
    tokens = batch.encoder if run == "encoder" else batch.decoder
    assert tokens is not None
    return tokens.queries


class BatchAdapters:
    """The stacked factors of some adapters, and which of them each token of a microbatch has."""

    def __init__(
        self,
        sites: Mapping[Any, Sequence[Site]],
        factors: Mapping[str, Tensor],
        batch: Microbatch,
    ) -> None:
        """`sites` has those of each linear that `factors` may adapt."""
        self._sites, self._factors, self._batch = sites, factors, batch
        self._routings: dict[tuple[RunName, int], Routing] = {}

    def adapts(self, linear: object) -> bool:
        return any(site.factor_names[0] in self._factors for site in self._sites.get(linear, ()))

    def matmul(
        self, linear: object, matrix: FrozenMatrix, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Returns this rank's outputs of a linear that it `adapts`."""
        sites = [site for site in self._sites[linear] if site.factor_names[0] in self._factors]
        updates = []
        for site in sites:
            down, up = (self._factors[name].to(inputs.dtype) for name in site.factor_names)
            updates.append(Update(down, up, site.columns))
        routing = self._routing(sites[0].run, len(inputs), len(updates[0].down))
        return adapted_matmul(matrix, inputs, bias, updates, routing)

    def _routing(self, run: RunName, tokens: int, adapters: int) -> Routing:
        if (run, tokens) not in self._routings:
            slots = queries_of(self._batch, run).adapters
            padded = F.pad(slots, (0, tokens - len(slots)))  # as sequence parallelism pads them
            self._routings[run, tokens] = Routing(padded, adapters)
        return self._routings[run, tokens]
