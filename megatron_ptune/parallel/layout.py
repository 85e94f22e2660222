"""How the ranks are arranged, and whether that fits the processes that were started."""

import logging
import math
import os
import shlex
import sys
from pathlib import Path

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.trainer_section import TrainerConfig
from megatron_ptune.specs.layout import Layout
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)

_TOKENS_PER_MICROBATCH = 4096
_LAYOUT_KEYS = {
    "tensor": "model.tensor_model_parallel_size",
    "pipeline": "model.pipeline_model_parallel_size",
    "data": "model.data_parallel_size",
}


def launched_ranks() -> int | None:
    """The world size, when a launcher started this process as a rank."""
    return int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ else None


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def plan_layout(model: ModelConfig, trainer: TrainerConfig) -> Layout:
    """The layout that the config asks for, if it uses exactly the ranks that there are."""
    devices = trainer.devices
    world_size = launched_ranks() or devices or 1
    nodes = math.ceil((launched_ranks() or 1) / local_ranks())
    if trainer.num_nodes not in (None, nodes):
        raise UserError(
            f"trainer.num_nodes is {trainer.num_nodes}, but the job was started on {nodes}. Start "
            "it on that many with srun or torchrun, or leave the setting out."
        )
    if launched_ranks() and devices not in (None, local_ranks()):
        logger.warning(
            f"trainer.devices={devices} has no effect: {local_ranks()} were started here."
        )
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    replicas, spare = divmod(world_size, tensor * pipeline)
    data = max(replicas, 1) if model.data_parallel_size == "auto" else model.data_parallel_size
    layout = Layout(tensor, pipeline, data)
    if layout.world_size == world_size:
        return layout
    message = (
        f"The world size is {world_size}, but {layout} needs {layout.world_size}. "
        f"This would work:\n  {command_for(layout)}"
    )
    if not spare:
        every_rank = Layout(tensor, pipeline, replicas)
        message += f"\nor, on {world_size} ranks:\n  {command_for(every_rank, 'data')}"
    raise UserError(message)


def micro_batch_size(layout: Layout, global_rows: int, mean_length: float) -> int:
    """As many rows as fit a token budget, in enough microbatches to keep a pipeline busy."""
    rows_in_budget = int(_TOKENS_PER_MICROBATCH / mean_length)
    microbatches = layout.data * (2 * layout.pipeline if layout.pipeline > 1 else 1)
    return max(1, min(rows_in_budget, math.ceil(global_rows / microbatches)))


def command_for(layout: Layout, *changed: str, also: str | None = None) -> str:
    """This process's own command, altered to run `layout`. `changed` names the sizes to set."""
    overrides = [f"{_LAYOUT_KEYS[size]}={getattr(layout, size)}" for size in changed]
    overrides += [also] if also else []
    replaced = {override.partition("=")[0] for override in overrides} | {"trainer.devices"}
    script, *arguments = sys.argv
    arguments = [word for word in arguments if word.partition("=")[0] not in replaced]
    is_ours = Path(script).name in ("ptune", "__main__.py")
    program = ["-m", "megatron_ptune"] if is_ours else [script]

    if launched_ranks() is None:
        start = ["ptune"] if is_ours else ["python", *program]
        overrides.append(f"trainer.devices={layout.world_size}")
    else:
        nodes = (launched_ranks() or 1) // local_ranks()
        nodes = nodes if layout.world_size % nodes == 0 else 1
        start = ["torchrun", *(["--nnodes", str(nodes)] if nodes > 1 else [])]
        start += ["--nproc-per-node", str(layout.world_size // nodes), *program]
        if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
            start = ["srun", "--ntasks", str(layout.world_size), "python", *program]
    return shlex.join([*start, *arguments, *overrides])
