"""An adapter's first values, and the fixed arrays that turn what trains into its A and B."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.kernels.budgets import DIRECTIONS
from megatron_ptune.model.layers.adapter_sites import Site
from megatron_ptune.model.methods.method import ArraySpecs
from megatron_ptune.model.stage import Stage


class AdapterStart(NamedTuple):
    """The parameters and the buffers of one task's adapter on a stage."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def start_adapter(
    stage: Stage, specs: ArraySpecs, stored: Prompt, generator: Callable[[str], torch.Generator]
) -> AdapterStart:
    """Returns an adapter that computes what the `stored` one does, or else changes nothing.

    B is trained in units of its weight's gain, so that one rate suits every projection. The inputs
    are not whitened yet. The ranks of a TP group call it together.
    """
    start = AdapterStart({}, {})
    for linear, sites in stage.adapter_sites.items():
        projections = {x.projection.name: x.projection for x in sites}.values()
        adapted = [x for x in projections if x.array_names[0] in specs]
        weight = linear.matrix.dense() if adapted else torch.empty(0)
        for projection in adapted:
            (a_name, b_name), inputs = projection.array_names, projection.inputs
            own_sites = [site for site in sites if site.projection is projection]
            gain = _root_mean_square(weight, own_sites, stage) * inputs**0.5
            drawn = 2 * torch.rand(specs[a_name].shape, generator=generator(a_name)) - 1
            a, b = drawn / inputs**0.5, torch.zeros(specs[b_name].shape)
            if a_name in stored:  # it is added to the whitened A, which is then its change
                rank = len(stored[a_name])
                a[:rank], b[:, :rank] = 0, torch.tensor(stored[b_name]) / gain
                padded = F.pad(torch.tensor(stored[a_name]), (0, 0, 0, len(a) - rank))
                start.buffers[f"{a_name}_offset"] = padded
            start.parameters.update({a_name: a, b_name: b})
            start.buffers[f"{a_name}_shrinking"] = torch.zeros(DIRECTIONS, inputs)
            start.buffers[f"{b_name}_unit"] = torch.full((projection.outputs, 1), gain)
    return start


def _root_mean_square(weight: Tensor, sites: list[Site], stage: Stage) -> float:
    """Returns that of a projection's whole weight. A rank's padding is zeros, and not counted."""
    norms = (torch.linalg.vector_norm(weight[x.columns], dtype=torch.float64) for x in sites)
    squares = torch.stack(list(norms)).square().sum()
    count = sum(len(x.inputs.span) * len(share.span) for x in sites for _, share in x.outputs)
    totals = torch.stack([squares, torch.full_like(squares, count)])
    squares, count = stage.runtime.world.tensor.all_reduce_(totals).tolist()
    return float(squares / count) ** 0.5 or 1.0
