"""Whether a backbone can be split over a layout, and which layers each stage gets."""

from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from megatron_ptune.errors import UserError, counted
from megatron_ptune.formats.architecture import Architecture
from megatron_ptune.parallel.layout import Layout, command_for

_SPLIT_RANK = "model.pipeline_model_parallel_split_rank"


def check_split(architecture: Architecture, layout: Layout, split_rank: int | None) -> None:
    """Raise an error that gives the numbers, and a command that would work."""
    widths = (architecture.heads, architecture.key_heads, architecture.ffn_size)
    tensor = max(n for n in range(1, layout.tensor + 1) if not any(w % n for w in widths))
    stages = min(layout.pipeline, architecture.layers)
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
            f"The backbone's {counted(architecture.layers, 'layer')} cannot fill "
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


def partition_layers(
    architecture: Architecture, stages: int, split_rank: int | None
) -> list[range]:
    """Each stage's layers. With a split rank, the stages before it hold exactly the encoder."""
    sizes = [architecture.layer_parameters(layer) for layer in range(architecture.layers)]
    if split_rank is None:
        counts = _balance(sizes, stages)
    else:
        encoder = architecture.encoder_layers
        counts = _balance(sizes[:encoder], split_rank)
        counts += _balance(sizes[encoder:], stages - split_rank)
    return [range(*bounds) for bounds in pairwise([0, *accumulate(counts)])]


def _possible_split_ranks(architecture: Architecture, stages: int) -> range:
    fewest = max(1, stages - architecture.decoder_layers)
    return range(fewest, min(architecture.encoder_layers, stages - 1) + 1)


def _balance(sizes: list[int], stages: int) -> tuple[int, ...]:
    """The layer counts with the least sum of squared loads, which is the most even division."""
    totals = [0, *accumulate(sizes)]

    @cache
    def best(end: int, stages: int) -> tuple[int, tuple[int, ...]]:
        if stages == 1:
            return totals[end] ** 2, (end,)
        # On a tie the later stage gets fewer layers, since the last one also runs the head.
        options = []
        for start in reversed(range(stages - 1, end)):
            cost, counts = best(start, stages - 1)
            options.append((cost + (totals[end] - totals[start]) ** 2, (*counts, end - start)))
        return min(options, key=lambda option: option[0])

    return best(len(sizes), stages)[1]
