"""Where adapters act in one rank's linears, and that rank's share of their arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import lora_names
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.model.projections import Projection

RunName = Literal["encoder", "decoder", "outputs"]

_BEFORE_MIXING = ("attention.query_key_value", "attention.input")


@dataclass(frozen=True)
class Site:
    """Adjacent outputs of a rank's linear that one projection makes."""

    projection: Projection
    factor_names: tuple[str, str]
    """The names under which a stage takes its stacked `factors`."""
    run: RunName
    """The tokens of a microbatch that go through the linear."""
    inputs: Share
    outputs: tuple[tuple[int, Share], ...]
    """For each of its parts, the part's first row in B, and this rank's share of it."""
    columns: slice
    """Where they are among the linear's outputs."""

    @property
    def widths(self) -> tuple[int, int]:
        """This rank's inputs and outputs."""
        return self.inputs.size, self.columns.stop - self.columns.start

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's [rank, inputs] and [rank, outputs] of a whole A and B."""
        up = b.T
        if sum(len(share.span) for _, share in self.outputs) < len(b):
            up = torch.cat([_own(up, start, share) for start, share in self.outputs], dim=1)
        return _own(a, 0, self.inputs), up


def sites_of(
    projection: Projection, shares: list[Share], split_dim: int, architecture: Architecture
) -> Iterator[Site]:
    """Yields a projection's sites, given the shares of its linear and which side they divide."""
    inputs = Share.even(projection.inputs, 0, 1)
    if split_dim == 1:
        (inputs,), shares = shares, [Share.even(projection.outputs, 0, 1)]
    columns = [0, *accumulate(share.size for share in shares)]
    places = [part.place for part in projection.parts]
    starts = [0, *accumulate(part.outputs for part in projection.parts)]
    # Qwen3.5 has its queries and their gates in one module, and a stage has the keys between them.
    for _, members in groupby(places, key=lambda place: place - places.index(place)):
        adjacent = list(members)
        yield Site(
            projection,
            lora_names(f"{projection.name}.{adjacent[0]}"),
            _run_of(projection, architecture),
            inputs,
            tuple((starts[places.index(place)], shares[place]) for place in adjacent),
            slice(columns[adjacent[0]], columns[adjacent[-1] + 1]),
        )


def _run_of(projection: Projection, architecture: Architecture) -> RunName:
    is_in_encoder = projection.layer < architecture.encoder_layers
    if is_in_encoder or projection.linear == "cross_attention.key_value":
        return "encoder"
    is_last = projection.layer == architecture.narrowed_layer
    return "outputs" if is_last and projection.linear not in _BEFORE_MIXING else "decoder"


def _own(whole: Tensor, start: int, share: Share) -> Tensor:
    """Returns a share of the columns from `start` on. Autograd would copy even a slice of all."""
    if len(share.span) == whole.shape[1] == share.size:
        return whole
    own = whole.narrow(1, start + share.span.start, len(share.span))
    return F.pad(own, (0, share.size - len(share.span)))
