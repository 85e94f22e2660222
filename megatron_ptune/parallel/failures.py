"""One message for a failure, however many ranks meet it or suffer from it.

The ranks agree on the first failure through the launcher's key-value store, which outlives them
and, unlike a collective, needs nothing from a rank that is dead or busy.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

_PATIENCE = timedelta(seconds=10)


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int
    rank: int


class FailureBoard:
    def __init__(self, store: "Store") -> None:
        self._store = store
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._first, self._shown = f"ptune/{attempt}/first", f"ptune/{attempt}/shown"

    def leave_showing_to_me(self) -> None:
        """For a launcher that reports its ranks' failure itself."""
        self._store.set(self._shown, "")

    def first(self) -> Failure | None:
        if not self._store.check([self._first]):
            return None
        return Failure(**json.loads(self._store.get(self._first)))

    def post(self, failure: Failure, show: Callable[[str], None]) -> Failure:
        """Show the failure if it is the job's first. Returns the first, once it has been shown."""
        posted = self._store.compare_set(self._first, "", json.dumps(asdict(failure)))
        first = Failure(**json.loads(posted))
        if first == failure and not self._store.check([self._shown]):
            show(failure.message)
            self._store.set(self._shown, "")
        # A launcher ends all ranks when one exits, so none may exit before the message is out.
        self._store.wait([self._shown], _PATIENCE)
        return first


def report_failure(message: str, exit_status: int, show: Callable[[str], None]) -> int:
    """Have one rank show the job's first failure, and return that failure's exit status."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        import torch.distributed as dist

        failure = Failure(message, exit_status, int(os.environ["RANK"]))
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            board = FailureBoard(dist.TCPStore(host, port, timeout=_PATIENCE))
            return board.post(failure, show).exit_status
        except dist.DistError:
            pass  # the launcher is gone; a message twice is better than none
    show(message)
    return exit_status
