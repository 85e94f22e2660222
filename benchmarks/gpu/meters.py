"""How much memory steps take on a device, and for how long they keep it busy."""

import gc
import math
import resource
from collections.abc import Callable, Iterable

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """With the weights. On a CPU, it is the peak of the whole process."""
    if device.type == "cpu":
        work()
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.cuda.reset_peak_memory_stats(device)
    work()
    passing = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    # A CUDA graph's replay allocates nothing: its memory shows only in what stays reserved.
    release_memory()
    return torch.cuda.memory_reserved(device) + passing


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def busy_seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The time in which at least one kernel or copy ran; on a CPU, an operator."""
    activity, kind = ProfilerActivity.CPU, DeviceType.CPU
    if device.type == "cuda":
        activity, kind = ProfilerActivity.CUDA, DeviceType.CUDA
    with profile(activities=[activity], acc_events=True) as profiler:
        work()
    # An annotation, such as the optimiser's, also spans the gaps between its kernels.
    events = [x for x in profiler.events() if x.device_type == kind and not x.is_user_annotation]
    if not events:
        raise RuntimeError("the profiler saw nothing run on the device")
    return covered_length((x.time_range.start, x.time_range.end) for x in events) / 1e6


def covered_length(intervals: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
