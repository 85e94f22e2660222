"""What a launcher has told this process about its job."""

import os
from pathlib import Path

from megatron_ptune.config.specs.layout import Layout


def launched_ranks() -> int | None:
    """The world size, when a launcher started this process as a rank."""
    return int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ else None


def local_ranks() -> int:
    """How many of the job's ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_has_bf16() -> bool:
    """Whether this CPU has instructions that multiply bfloat16. Others emulate them slowly."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text().split()


def needs_ranks_started(layout: Layout) -> bool:
    """Whether the layout has several ranks, and no launcher has started them."""
    return launched_ranks() is None and layout.world_size > 1


def has_launcher() -> bool:
    """Whether torchrun, our own launcher or, under srun, the first rank hosts a store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def host_memory() -> int:
    """This machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
