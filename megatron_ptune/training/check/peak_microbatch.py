"""The heaviest microbatch of a run, in the tokens that packing leaves to compute."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.data.examples import Examples
from megatron_ptune.data.rows import EXTERNAL, TokenIds
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.prefixes import common_length

_ROWS_WALKED = 100_000
_ROWS_COMPARED = 256


class MicrobatchSize(NamedTuple):
    """A microbatch's rows, the tokens of each stack, and the positions that have outputs."""

    rows: int
    encoder: float
    decoder: float
    outputs: float


def peak_microbatch(plan: RunPlan) -> MicrobatchSize:
    """Returns the size of the heaviest microbatch that the run is likely to meet.

    It counts what only some rows start with for each of them, since those may not meet.
    """
    data, batch = plan.data, plan.loop.batch
    examples = data.training or data.validation or data.test
    count = math.ceil(batch.global_size / (plan.placement.layout.data * batch.micro_size))
    count *= plan.placement.layout.data
    rows = math.ceil(batch.global_size / count)
    sizes, prefixes = _packed_sizes(plan, examples)

    steps = plan.loop.schedule.total_steps
    groups = [sizes[numbers] for numbers in data.coming_batches(0, steps, _ROWS_WALKED)]
    if not steps or len(groups) < steps:  # it may then meet any row
        groups.append(sizes)
    encoder, decoder, outputs = max((_with_longest_row(group, rows) for group in groups), key=sum)
    decoder += sum(sorted(prefixes)[-rows:])
    return MicrobatchSize(rows, encoder, decoder, outputs)


def _with_longest_row(sizes: NDArray[np.int64], rows: int) -> NDArray[np.float64]:
    """Returns the summed sizes of the longest row, and of average ones that fill a microbatch."""
    longest = sizes[sizes.sum(axis=1).argmax()]
    others = len(sizes) - 1
    return longest + (sizes.sum(axis=0) - longest) * min(rows - 1, others) / max(1, others)


def _packed_sizes(plan: RunPlan, examples: Examples) -> tuple[NDArray[np.int64], list[int]]:
    """Each row's own encoder tokens, decoder tokens and outputs; and each task's shared prefix."""
    columns = [examples.column(name) for name in ("encoder_tokens", "decoder_tokens", "targets")]
    sizes = np.stack(columns, axis=1, dtype=np.int64)
    sizes[:, 1] = (sizes[:, 1] - 1).clip(min=0)  # the last token is only predicted
    can_share = plan.kernels.share_prefix and plan.backbone.architecture.kind == "decoder"
    prefixes = []
    for name, task in plan.prompts.tasks.items():
        is_member = examples.is_of(name)
        rows = examples.where(is_member).rows[:_ROWS_COMPARED]
        if not rows:
            continue
        added = OBJECTIVES[task.objective].added_targets(task, examples.where(is_member))
        sizes[is_member, 1:] += added[:, None]
        deep_encoder = deep_decoder = 0
        if task.depth == "layers":
            deep_encoder, deep_decoder = (
                _virtual_tokens(rows[0].encoder_ids),
                _virtual_tokens(rows[0].decoder_ids),
            )
        shared = deep_decoder
        if can_share and name not in plan.prompts.external_widths:
            shared = common_length([row.decoder_ids[:-1] for row in rows])
        sizes[is_member, :2] -= deep_encoder, shared
        prefixes.append(shared - deep_decoder)
    return sizes.clip(min=0), prefixes


def _virtual_tokens(ids: TokenIds | None) -> int:
    return 0 if ids is None else int(((ids < 0) & (ids != EXTERNAL)).sum())
