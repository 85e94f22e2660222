"""Whether a run's archive will be within the format's limits, from the shapes alone."""

import json
import math
from collections.abc import Iterator

from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.formats.storage import tar
from megatron_ptune.formats.storage.private_texts import without_texts
from megatron_ptune.kernels.budgets import FLOAT32
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.errors import UserError

# Generous for a member's header, padding, line of the manifest and list of arrays.
_BYTES_BESIDE_A_MEMBER = 2048
_BYTES_BESIDE_AN_ARRAY = 256
_OTHER_BYTES = 2**15


def check_archive_size(plan: RunPlan) -> None:
    """Raise UserError if the run's archive would be too large to write."""
    sizes = list(_member_sizes(plan))
    total = sum(sizes) + len(sizes) * _BYTES_BESIDE_A_MEMBER + _OTHER_BYTES
    if total <= tar.MAX_BYTES and len(sizes) <= tar.MAX_MEMBERS:
        return
    fixes = ["Lower total_virtual_tokens" if plan.prompts.lora is None else "Lower model.lora.rank"]
    if plan.prompts.encoder is not None:
        fixes.append("lower model.p_tuning.encoder_hidden")
    if len(plan.existing_tasks) + len(plan.prompts.tasks) > 1:
        fixes.append("keep the tasks in separate archives, which `ptune serve` takes together")
    raise UserError(
        f"This run's archive would have {total / 2**30:.2f} GiB in {len(sizes):,} members, and an "
        f"archive holds at most {tar.MAX_BYTES >> 30} GiB and {tar.MAX_MEMBERS:,} members. "
        f"{', or '.join(fixes)}."
    )


def _member_sizes(plan: RunPlan) -> Iterator[int]:
    existing, layout = plan.existing_tasks.values(), plan.placement.layout
    yield 0  # the manifest
    yield from [_settings_size(plan)] * 2  # the contents, and the provenance
    for tokenizer in {plan.tokenizer.spec, *(task.spec.tokenizer for task in existing)}:
        if tokenizer is not None:
            yield len(tokenizer.definition.encode())
    for stored in existing:
        yield sum(array.nbytes + _BYTES_BESIDE_AN_ARRAY for array in stored.arrays.values())
    for encoder in {task.encoder for task in existing if task.encoder is not None}:
        yield from (sum(x.nbytes for x in rank.values()) for rank in encoder.weights.ranks)
    for specs in plan.prompts.arrays.values():
        numbers = sum(math.prod(spec.shape) for spec in specs.values())
        if plan.prompts.encoder is not None:  # the encoder's inputs are stored too
            numbers += math.prod(specs[EMBEDDINGS].shape)
        yield FLOAT32 * numbers + len(specs) * _BYTES_BESIDE_AN_ARRAY
    if plan.prompts.encoder is not None:  # each TP rank of the first stage has its own file
        width = plan.backbone.architecture.hidden_size
        weights = plan.prompts.encoder.parameters(width, layout.tensor)
        yield from [math.ceil(FLOAT32 * weights)] * layout.tensor
        yield from [0] * (layout.tensor * (layout.pipeline - 1))


def _settings_size(plan: RunPlan) -> int:
    config = plan.record.config
    if not plan.output.archives_private_texts:
        config = without_texts(config)
    return len(json.dumps(config, indent=1))
