"""Whitening an adapter's inputs, so that it learns in all their directions at a like speed.

A linear's inputs vary far more in a few directions than in the rest, and a rate that suits those
leaves the rest untrained. So A is what trains times P, which shrinks the strongest directions.
The backbone is frozen, so P is found once. It is I - VᵀV, for the `shrinking` V.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.kernels.budgets import DIRECTIONS
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.layers.adapter_sites import Site
from megatron_ptune.model.layers.adapters import queries_of
from megatron_ptune.model.stage import Stage

_SPARE_DIRECTIONS = 16
_ITERATIONS = 3
_ROUNDING = 1e-5


def whitened(a: Tensor, shrinking: Tensor) -> Tensor:
    """Returns AP for each of several A, each with its own V."""
    return a.baddbmm(a @ shrinking.mT, shrinking, alpha=-1)


def shrinking_for(inputs: Tensor) -> Tensor:
    """Returns the V that scales the inputs' strongest directions down to the weakest of them.

    It is [DIRECTIONS, width], with rows of zeros where the inputs have fewer directions.
    """
    strengths, directions = _strongest_directions(inputs)
    is_real = strengths > _ROUNDING * strengths[0]
    weakest = strengths.where(is_real, torch.inf).min()
    shares = (1 - weakest / strengths).where(is_real, 0)
    return F.pad(shares.sqrt()[:, None] * directions, (0, 0, 0, DIRECTIONS - len(shares)))


@contextmanager
def measuring_shrinking(
    stage: Stage, batch: Microbatch, names: set[str]
) -> Iterator[dict[str, Tensor]]:
    """Yields a dict, which a pass of the batch fills with the V of this stage's As in `names`.

    The ranks of a stage get the same values.
    """
    found: dict[str, Tensor] = {}
    world = stage.runtime.world

    def observe(sites: list[Site], _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        tokens, share = len(queries_of(batch, sites[0].run).positions), sites[0].inputs
        inputs = arguments[0][:tokens, : len(share.span)].float()
        if len(share.span) < share.whole:
            spare = share.span.start, share.whole - share.span.stop
            inputs = world.tensor.all_reduce_(F.pad(inputs, spare))
        # A GPU's sums vary, and copies of a parameter must not part.
        shrinking = world.data.broadcast_(world.tensor.broadcast_(shrinking_for(inputs)))
        found.update({site.projection.array_names[0]: shrinking for site in sites})

    with ExitStack() as hooks:
        for linear, sites in stage.adapter_sites.items():
            if adapted := [site for site in sites if site.projection.array_names[0] in names]:
                hooks.enter_context(linear.register_forward_pre_hook(partial(observe, adapted)))
        yield found


def _strongest_directions(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the highest singular values, and their right vectors as rows.

    This is `torch.svd_lowrank`'s iteration, from a start that no device or order of tokens changes.
    """
    # A row that overflows is the training step's to report.
    inputs, width = inputs.nan_to_num(0, 0, 0), inputs.shape[1]
    size = width, min(width, DIRECTIONS + _SPARE_DIRECTIONS)
    basis = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(inputs.device)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(inputs.T @ (inputs @ basis)).Q
    _, strengths, rotation = torch.linalg.svd(inputs @ basis, full_matrices=False)
    return strengths[:DIRECTIONS], rotation[:DIRECTIONS] @ basis.T
