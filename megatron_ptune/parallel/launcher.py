"""Starting local ranks for `trainer.devices`, as torchrun would, but keeping their exit status."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import torch.distributed as dist

from megatron_ptune.parallel.failures import FailureBoard
from megatron_ptune.parallel.signals import STOP_SIGNALS, handling_stop_signals
from megatron_ptune.utils.errors import PtuneError, RunInterruptedError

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
    board.mark_shown()  # by our caller, as an exception
    environment = os.environ | {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "megatron_ptune", *arguments]
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _: object) -> None:
        for process in ranks:
            process.send_signal(number)

    try:
        for rank in map(str, range(count)):
            variables = environment | {"RANK": rank, "LOCAL_RANK": rank}
            # In sessions of their own, the ranks get a terminal's Ctrl-C once, through us.
            ranks.append(subprocess.Popen(command, env=variables, start_new_session=True))
        with handling_stop_signals(forward):
            ended = _wait_for_first_fault(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()

    failure = board.first()
    if ended is not None and ended[1] < 0:
        name = signal.Signals(-ended[1]).name
        hint = " If no one sent that, the machine ran out of memory." if name == "SIGKILL" else ""
        kind = RunInterruptedError if -ended[1] in STOP_SIGNALS else PtuneError
        raise kind(f"Rank {ended[0]} was ended by {name}.{hint}")
    if failure is not None:
        raise failure.as_error()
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
