"""Damping an adapter's steps on queries and keys, in layers whose attention logits are large.

A step that changes a query by some share changes its logits by that share of their size. They are
usually below 8, but in the thousands in Pythia's last layers, where any step that suits the other
projections scrambles the attention.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.layers.adapter_sites import Site
from megatron_ptune.model.layers.adapters import queries_of
from megatron_ptune.model.layers.blocks import SelfAttention
from megatron_ptune.model.projections import Projection
from megatron_ptune.model.stage import Stage

_USUAL_LOGIT = 8.0
_QUERIES_AND_KEYS = 2  # the first parts of a stage's stacked linear


@contextmanager
def measuring_damping(
    stage: Stage, batch: Microbatch, names: set[str]
) -> Iterator[dict[str, Tensor]]:
    """Yields a dict, which a pass of the batch fills with a factor for each row of some Bs.

    Those are the Bs in `names` that need damping. The ranks of a stage get the same values.
    """
    found: dict[str, Tensor] = {}

    def observe(
        layer: SelfAttention, sites: list[Site], _: nn.Module, __: object, projected: Tensor
    ) -> None:
        tokens = len(queries_of(batch, sites[0].run).positions)
        logit = _logit_size(layer, projected[:tokens], stage)
        if _USUAL_LOGIT < logit < torch.inf:  # a row that overflows is the step's to report
            for site in sites:
                factors = _row_factors(site.projection, _USUAL_LOGIT / logit)
                found[site.projection.array_names[1]] = factors.to(projected.device)

    with ExitStack() as hooks:
        for layer in stage.modules():
            if not isinstance(layer, SelfAttention) or layer.spec.query_key_norm is not None:
                continue  # a norm undoes the size of queries and keys
            linear = layer.query_key_value
            sites = [x for x in stage.adapter_sites[linear] if x.projection.array_names[1] in names]
            if sites:
                hooks.enter_context(linear.register_forward_hook(partial(observe, layer, sites)))
        yield found


def _logit_size(layer: SelfAttention, projected: Tensor, stage: Stage) -> float:
    """Returns the RMS of the logits that queries and keys of these sizes have at random angles."""
    world, shares = stage.runtime.world, layer.query_key_value.shares
    parts = projected.split([share.size for share in shares], dim=1)[:_QUERIES_AND_KEYS]
    squares = torch.stack([x.float().square().sum(1).mean() for x in parts])
    widths = squares.new_tensor([len(share.span) for share in shares[:_QUERIES_AND_KEYS]])
    squares, widths = world.tensor.all_reduce_(torch.stack([squares, widths]))
    size = (squares / widths).sqrt().prod() * layer.spec.scale * layer.spec.head_size**0.5
    return float(world.data.broadcast_(size))  # a GPU's sums vary


def _row_factors(projection: Projection, factor: float) -> Tensor:
    by_part = [factor if part.place < _QUERIES_AND_KEYS else 1.0 for part in projection.parts]
    rows = torch.tensor([part.outputs for part in projection.parts])
    return torch.tensor(by_part).repeat_interleave(rows)[:, None]
