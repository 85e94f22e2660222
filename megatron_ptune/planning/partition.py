"""Whether a backbone can be split over a layout, and which layers each stage gets."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise

from megatron_ptune.parallel.layout import command_for
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.layout import Layout
from megatron_ptune.utils.errors import UserError, counted

_SPLIT_RANK = "model.pipeline_model_parallel_split_rank"


def check_split(architecture: Architecture, layout: Layout, split_rank: int | None) -> None:
    """Raise an error that gives the numbers, and a command that would work."""
    mlp_size = math.gcd(*(layer.mlp.size for layer in architecture.layers))
    widths = (architecture.heads, architecture.key_heads, mlp_size)
    tensor = max(n for n in range(1, layout.tensor + 1) if not any(w % n for w in widths))
    stages = min(layout.pipeline, architecture.num_layers)
    split_ranks = _possible_split_ranks(architecture, stages)
    problems, changed, split_override = [], [], None
    if tensor != layout.tensor:
        changed.append("tensor")
        problems.append(
            f"The backbone's {widths[0]} attention heads, {widths[1]} key/value heads and "
            f"{widths[2]} feed-forward units do not all divide by TP={layout.tensor}."
        )
    if stages != layout.pipeline:
        changed.append("pipeline")
        problems.append(
            f"The backbone's {counted(architecture.num_layers, 'layer')} cannot fill "
            f"PP={layout.pipeline} stages."
        )
    if split_rank is not None and split_rank not in split_ranks:
        nearest = min(split_ranks, key=lambda rank: abs(rank - split_rank), default="null")
        split_override = f"{_SPLIT_RANK}={nearest}"
        problems.append(
            f"{_SPLIT_RANK}={split_rank} does not divide {counted(stages, 'stage')} between "
            f"{architecture.encoder_layers} encoder and {architecture.decoder_layers} decoder "
            "layers."
        )
    if problems:
        working = replace(layout, tensor=tensor, pipeline=stages)
        command = command_for(working, *changed, also=split_override)
        raise UserError(f"{' '.join(problems)} This would work:\n  {command}")


@dataclass(frozen=True)
class Workload:
    """The tokens of some typical rows, after any shared prefix."""

    source: int
    text: int
    targets: int


def partition_layers(
    architecture: Architecture,
    stages: int,
    split_rank: int | None,
    workload: Workload | None = None,
) -> list[range]:
    """Each stage's layers, evening out both the weights and, given a workload, the work.

    With a split rank, the stages before it hold exactly the encoder.
    """
    loads = [[architecture.layer_parameters(layer) for layer in range(architecture.num_layers)]]
    if workload is not None:
        loads.append(_work_by_layer(architecture, workload))
    if split_rank is None:
        counts = _balance(loads, stages)
    else:
        encoder = architecture.encoder_layers
        counts = _balance([load[:encoder] for load in loads], split_rank)
        counts += _balance([load[encoder:] for load in loads], stages - split_rank)
    return [range(*bounds) for bounds in pairwise([0, *accumulate(counts)])]


def _work_by_layer(architecture: Architecture, workload: Workload) -> list[int]:
    """Multiplications by weights. The last layer works on targets only, and runs the head."""
    hidden, encoder = architecture.hidden_size, architecture.encoder_layers
    key_value = 2 * hidden * architecture.key_heads * architecture.head_size
    layer = architecture.layer_parameters(encoder)
    work = [architecture.layer_parameters(0) * workload.source] * encoder
    work += [layer * workload.text + key_value * workload.source] * architecture.decoder_layers
    work[-1] -= (layer - key_value) * (workload.text - workload.targets)
    work[-1] += architecture.vocab_size * hidden * workload.targets * architecture.generates
    return work


def _possible_split_ranks(architecture: Architecture, stages: int) -> range:
    fewest = max(1, stages - architecture.decoder_layers)
    return range(fewest, min(architecture.encoder_layers, stages - 1) + 1)


def _balance(loads: list[list[int]], stages: int) -> tuple[int, ...]:
    """The layer counts with the least sum of squared shares of each load: the most even ones."""
    totals = [[0, *accumulate(load)] for load in loads]

    def unevenness(start: int, end: int) -> Fraction:
        return sum((Fraction(t[end] - t[start], t[-1]) ** 2 for t in totals), Fraction())

    @cache
    def best(end: int, stages: int) -> tuple[Fraction, tuple[int, ...]]:
        if stages == 1:
            return unevenness(0, end), (end,)
        # On a tie the later stage gets fewer layers, since the last one also runs the head.
        options = []
        for start in reversed(range(stages - 1, end)):
            cost, counts = best(start, stages - 1)
            options.append((cost + unevenness(start, end), (*counts, end - start)))
        return min(options, key=lambda option: option[0])

    return best(len(loads[0]), stages)[1]
