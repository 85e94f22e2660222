"""Starting local ranks for `trainer.devices`, as torchrun would, but keeping their exit status."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import torch.distributed as dist

from megatron_ptune.errors import PtuneError, UserError
from megatron_ptune.parallel.failures import FailureBoard

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


def run_local_ranks(count: int, arguments: Sequence[str]) -> None:
    """Run `ptune ARGUMENTS` on each rank, and raise the first failure that any of them had."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    board = FailureBoard(store)
    board.leave_showing_to_me()
    environment = os.environ | {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "megatron_ptune", *arguments]
    ranks = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]
    try:
        ended = _wait_for_first_fault(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()

    if ended is not None and ended[1] < 0:
        rank, name = ended[0], signal.Signals(-ended[1]).name
        hint = " If no one sent that, the machine ran out of memory." if name == "SIGKILL" else ""
        raise PtuneError(f"Rank {rank} was ended by {name}.{hint}")
    if failure := board.first():
        kind = UserError if failure.exit_status == UserError.exit_status else PtuneError
        raise kind(failure.message)
    if ended is not None:
        raise PtuneError(f"Rank {ended[0]} exited with status {ended[1]}.")


def _wait_for_first_fault(ranks: Sequence[subprocess.Popen[bytes]]) -> tuple[int, int] | None:
    """The first rank to fail and its exit status, after the others had a moment to follow."""
    fault, deadline = None, float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in ranks]
        if fault is None and any(statuses):
            status, rank = min((status, rank) for rank, status in enumerate(statuses) if status)
            fault, deadline = (rank, status), time.monotonic() + _GRACE_SECONDS
        if None not in statuses:
            break
        time.sleep(_POLL_SECONDS)
    return fault
