"""Whitening an adapter, so that it learns in all directions at a like speed.

A linear's inputs vary far more in a few directions than in the rest, and a rate that suits those
leaves the rest untrained. So A is what trains times P, which shrinks the strongest directions.
The outputs' gradient is as uneven, so B is such a P times what trains. The backbone is frozen, so
each P is found once. It is I - VᵀV, for the `shrinking` V.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.kernels.budgets import INPUT_DIRECTIONS, OUTPUT_DIRECTIONS
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.layers.adapter_sites import Site
from megatron_ptune.model.layers.adapters import queries_of
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.world import World

_SPARE_DIRECTIONS = 16
_ITERATIONS = 3
_ROUNDING = 1e-5
# With two labels, a late layer's gradient is nearly all in one direction, which must still learn.
_LEAST_OUTPUT_SCALE = 1 / 32


def with_whitened_inputs(a: Tensor, shrinking: Tensor) -> Tensor:
    """Returns AP for each of several A, each with its own V."""
    return a.baddbmm(a @ shrinking.mT, shrinking, alpha=-1)


def with_whitened_outputs(b: Tensor, shrinking: Tensor) -> Tensor:
    """Returns PB for each of several B, each with its own V."""
    return b.baddbmm(shrinking.mT, shrinking @ b, alpha=-1)


def shrinking_for(vectors: Tensor, count: int, least_scale: float = 0.0) -> Tensor:
    """Returns the V that scales some vectors' strongest directions down to the weakest of them.

    It is [count, width], with rows of zeros where the vectors have fewer directions.
    """
    strengths, directions = _strongest_directions(vectors, count)
    is_real = strengths > _ROUNDING * strengths[0]
    level = strengths.where(is_real, torch.inf).min().clamp(min=least_scale * strengths[0])
    shares = (1 - level / strengths).where(is_real, 0).clamp(min=0)
    return F.pad(shares.sqrt()[:, None] * directions, (0, 0, 0, count - len(shares)))


def output_shrinking(gradients: Sequence[Tensor], world: World) -> Tensor:
    """Returns the V of a B from its gradients on several batches. A stage's ranks ask together.

    Each column of those is a sum of the outputs' gradients, with weights that A makes random.
    """
    vectors = torch.cat([x.T.to(world.device) for x in gradients])
    # Shrinking most of the directions that there are would only lower the rate.
    count = min(OUTPUT_DIRECTIONS, max(1, min(vectors.shape) // 4))
    shrinking = shrinking_for(vectors, count, _LEAST_OUTPUT_SCALE)
    return _agreed(F.pad(shrinking, (0, 0, 0, OUTPUT_DIRECTIONS - count)), world)


def input_shrinking(
    stage: Stage, batch: Microbatch, names: set[str], run: Callable[[], object]
) -> dict[str, Tensor]:
    """Returns the V of each A in `names` on this stage. `run` passes the batch through it.

    All ranks call it together, and those of a stage get the same values.
    """
    found: dict[str, Tensor] = {}
    world = stage.runtime.world

    def observe(sites: list[Site], _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        tokens, share = len(queries_of(batch, sites[0].run).positions), sites[0].inputs
        inputs = arguments[0][:tokens, : len(share.span)].float()
        if len(share.span) < share.whole:
            spare = share.span.start, share.whole - share.span.stop
            inputs = world.tensor.all_reduce_(F.pad(inputs, spare))
        shrinking = _agreed(shrinking_for(inputs, INPUT_DIRECTIONS), world)
        found.update({site.projection.array_names[0]: shrinking for site in sites})

    hooks = []
    for linear, sites in stage.adapter_sites.items():
        if adapted := [site for site in sites if site.projection.array_names[0] in names]:
            hooks.append(linear.register_forward_pre_hook(partial(observe, adapted)))
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return found


def _agreed(shrinking: Tensor, world: World) -> Tensor:
    """A GPU's sums vary, and copies of a parameter must not part."""
    return world.data.broadcast_(world.tensor.broadcast_(shrinking))


def _strongest_directions(vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the highest singular values, and their right vectors as rows.

    This is `torch.svd_lowrank`'s iteration, from a start that no device or order of tokens changes.
    """
    # A row that overflows is the training step's to report.
    vectors, width = vectors.nan_to_num(0, 0, 0), vectors.shape[1]
    size = width, min(width, count + _SPARE_DIRECTIONS)
    basis = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(vectors.device)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(vectors.T @ (vectors @ basis)).Q
    _, strengths, rotation = torch.linalg.svd(vectors @ basis, full_matrices=False)
    return strengths[:count], rotation[:count] @ basis.T
