"""Which layers each pipeline stage gets."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise

from megatron_ptune.config.specs.architecture import Architecture


@dataclass(frozen=True)
class Workload:
    """The tokens of some typical rows, after any shared prefix."""

    encoder: int
    decoder: int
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
        last = architecture.most_stages - 1  # no stage starts after this layer
        counts = _balance([[*load[:last], sum(load[last:])] for load in loads], stages)
    else:
        encoder = architecture.encoder_layers
        counts = _balance([load[:encoder] for load in loads], split_rank)
        counts += _balance([load[encoder:] for load in loads], stages - split_rank)
    starts = [0, *accumulate(counts[:-1])]
    return [range(*bounds) for bounds in pairwise([*starts, architecture.num_layers])]


def _work_by_layer(architecture: Architecture, workload: Workload) -> list[int]:
    """Multiplications by weights. The last layer works on targets only, and runs the head."""
    hidden, encoder = architecture.hidden_size, architecture.encoder_layers
    key_value = 2 * hidden * architecture.key_heads * architecture.head_size
    layers = [layer.parameters(hidden, active=True) for layer in architecture.layers]
    work = [layer * workload.encoder for layer in layers[:encoder]]
    work += [layer * workload.decoder + key_value * workload.encoder for layer in layers[encoder:]]
    if architecture.narrowed_layer is not None:
        work[-1] -= (layers[-1] - key_value) * (workload.decoder - workload.targets)
    work[-1] += architecture.vocab_size * hidden * workload.targets * architecture.generates
    return work


def _balance(loads: list[list[int]], stages: int) -> tuple[int, ...]:
    """The layer counts with the least sum of squared shares of each load: the most even ones."""
    totals = [[0, *accumulate(load)] for load in loads if any(load)]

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
