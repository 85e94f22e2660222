"""Meeting the other ranks, and parting from them. No GPU is touched yet."""

import atexit
import os
import secrets
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ptune.config.specs.execution import Placement
from megatron_ptune.config.trainer_section import Accelerator
from megatron_ptune.parallel.environment import launched_ranks, local_ranks, usable_cores
from megatron_ptune.parallel.failures import Failure
from megatron_ptune.parallel.group import Group
from megatron_ptune.parallel.heartbeat import Heartbeat
from megatron_ptune.parallel.reporting import reporter
from megatron_ptune.parallel.signals import resend_postponed_signal
from megatron_ptune.parallel.watchdog import exit_at_once, watchdog
from megatron_ptune.utils.background import Background
from megatron_ptune.utils.errors import UserError

NO_TIMEOUT = timedelta(days=365)
"""The timeout of exchanges over gloo, where the watchdog decides how long is too long."""

_BACKSTOP = timedelta(minutes=1)
_POLL_SECONDS = 0.005

_everyone: list[Group] = []


def choose_device(accelerator: Accelerator) -> torch.device:
    """The device on which this rank computes."""
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if not gpus and accelerator != "gpu":
        return torch.device("cpu")
    if gpus < local_ranks():
        raise UserError(
            f"Each rank needs a GPU of its own: this node has {gpus} for {local_ranks()}. "
            "Start fewer ranks, or set trainer.accelerator=cpu. Under Slurm, ask for "
            "--gpus-per-node, not --gpus-per-task."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def backend_timeout(placement: Placement) -> timedelta:
    """The backend's timeout: later than the watchdog's, which gives a message where NCCL aborts."""
    return timedelta(seconds=placement.timeout_seconds) + _BACKSTOP


def connect(placement: Placement) -> Group:
    """Returns the group of all ranks, which stay connected until they exit.

    They call it together, under the watchdog.
    """
    device = choose_device(placement.accelerator)
    if not (_everyone and dist.is_initialized()):
        resend_postponed_signal()  # gloo is noisy about a rank that leaves while they connect
        is_ours = not dist.is_initialized()
        atexit.register(_disconnect, placement.timeout_seconds, owns_groups=is_ours)
        # Waiting here for a rank that is late, this thread could not take a signal.
        _everyone[:] = [Background().call(lambda: _connect(device, backend_timeout(placement)))]
        # torchrun sets OMP_NUM_THREADS=1 of its own accord; any other value is the user's choice.
        if is_ours and local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
            torch.set_num_threads(max(1, usable_cores() // local_ranks()))
    return _everyone[0]


def _connect(device: torch.device, timeout: timedelta) -> Group:
    if not dist.is_initialized():
        _start_default_group(device, timeout)
    assert dist.group.WORLD is not None
    if dist.get_world_size() == 1:
        return Group(dist.group.WORLD)
    hosts, beats = (dist.new_group(backend="gloo", timeout=NO_TIMEOUT) for _ in range(2))
    watchdog().heartbeat = Heartbeat(beats, lambda: watchdog().is_excused)
    everyone = Group(dist.group.WORLD, hosts)
    reporter().name_attempt(everyone.broadcast_object(secrets.token_hex(8)))
    return everyone


def _start_default_group(device: torch.device, timeout: timedelta) -> None:
    if launched_ranks() is None:
        # A program may use the GPU for one model and the CPU for the next.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        # With a `device_id`, each of megatron-core's many groups would become a communicator.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)


def _disconnect(timeout_seconds: float, *, owns_groups: bool) -> None:
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None and (launched_ranks() or 1) > 1:
        # Python has shown the traceback, and would exit with this status.
        reporter().last_words(reporter().post(Failure.of(uncaught)), is_shown=True)
        exit_at_once(1)
    heartbeat = watchdog().heartbeat
    if heartbeat is not None and not heartbeat.leave(reporter().call, timeout_seconds):
        # The heartbeat's thread would abort the process, if it woke while Python shuts down.
        Failure.of_timeout(timeout_seconds).show()
        exit_at_once(1)
    # Gloo's threads free an exchange's tensors after it has ended, which would abort it too.
    deadline = time.monotonic() + timeout_seconds
    while _is_gloo_busy() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    is_orderly = heartbeat is None or heartbeat.deserted_from != 0
    if not (owns_groups and dist.is_initialized()):
        return
    # NCCL's shutdown waits for the other ranks, who may be stuck or gone.
    if dist.get_backend() != "nccl" or (is_orderly and not watchdog().last_call_failed):
        dist.destroy_process_group()


def _is_gloo_busy() -> bool:
    """Whether Linux lists one of gloo's workers as running. PyTorch has no call that joins them."""
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended
            if b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes():
                return True
    return False
