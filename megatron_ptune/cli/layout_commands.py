"""The user's own command, altered to run a layout that would work."""

import os
import shlex
import sys
from pathlib import Path

from megatron_ptune.parallel.environment import launched_ranks, local_ranks
from megatron_ptune.specs.layout import LayoutFix


def command_for(fix: LayoutFix) -> str:
    script, *arguments = sys.argv
    replaced = {override.partition("=")[0] for override in fix.overrides} | {"trainer.devices"}
    arguments = [word for word in arguments if word.partition("=")[0] not in replaced]
    is_ours = Path(script).name in ("ptune", "__main__.py")
    program = ["-m", "megatron_ptune"] if is_ours else [script]
    world_size = launched_ranks()
    if world_size is None:
        start = ["ptune"] if is_ours else ["python", *program]
        return shlex.join([*start, *arguments, *fix.overrides, f"trainer.devices={fix.ranks}"])
    return shlex.join([*_launcher(fix.ranks, world_size), *program, *arguments, *fix.overrides])


def _launcher(ranks: int, world_size: int) -> list[str]:
    if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return ["srun", "--ntasks", str(ranks), "python"]
    nodes = world_size // local_ranks()
    if nodes == 1 or ranks % nodes:
        return ["torchrun", "--nproc-per-node", str(ranks)]
    return ["torchrun", "--nnodes", str(nodes), "--nproc-per-node", str(ranks // nodes)]
