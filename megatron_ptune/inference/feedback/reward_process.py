"""Calling a user's reward function, in a worker of its own."""

import json
import os
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megatron_ptune.inference.feedback import reward_worker
from megatron_ptune.utils.errors import UserError

_GRACE_SECONDS = 2
# Otherwise a function that uses torch would take itself for one of the job's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class RewardError(Exception):
    """What a reward function did wrong, in words that follow its name."""


class RewardProcess:
    """A loaded reward function, whose worker ends with this object."""

    def __init__(self, name: str, setting: str, seconds: float) -> None:
        """Raises UserError if the function cannot be loaded."""
        self._seconds = seconds
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", reward_worker.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={key: x for key, x in os.environ.items() if key not in _RANK_VARIABLES},
            process_group=0,  # a signal to the job is for the job to handle
        )
        self._end = weakref.finalize(self, _end, self._worker, os.getpid())
        reply = self._ask([name, setting, seconds, sys.path], None)
        if reply is None or "error" in reply:
            self._end()
            ended = f"{setting}: {name} ends its process as it is loaded. Mend it."
            raise UserError(ended if reply is None else reply["error"])

    def __call__(self, prediction: str, row: Mapping[str, Any] | None) -> float:
        """Returns an answer's reward. Raises RewardError."""
        started = time.monotonic()
        reply = self._ask([prediction, row], self._seconds + _GRACE_SECONDS)
        if reply is None:
            self._end()
            if time.monotonic() - started >= self._seconds:
                raise RewardError(f"takes more than its reward_timeout of {self._seconds:g} s")
            raise RewardError(f"ends its process (status {self._worker.returncode})")
        if "error" in reply:
            raise RewardError(reply["error"])
        return float(reply["reward"])

    def _ask(self, request: list[Any], seconds: float | None) -> dict[str, Any] | None:
        """Returns the worker's reply, or None if it gives none in time."""
        requests, replies = self._worker.stdin, self._worker.stdout
        assert requests is not None
        assert replies is not None
        with suppress(BrokenPipeError):
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        waiting = select.poll()
        waiting.register(replies)
        line = replies.readline() if waiting.poll(seconds and 1000 * seconds) else b""
        return json.loads(line) if line else None


def _end(worker: "subprocess.Popen[bytes]", owner: int) -> None:
    """Ends a worker with whatever it has started. A forked process leaves its parent's alone."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), worker:  # which closes its pipes, and waits
            pass
