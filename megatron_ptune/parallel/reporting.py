"""One message for a failure, however many ranks meet it or suffer from it."""

import atexit
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from megatron_ptune.parallel.environment import has_launcher, launched_ranks
from megatron_ptune.parallel.failures import Failure, FailureBoard
from megatron_ptune.parallel.slurm import first_rank_hosts_store
from megatron_ptune.utils.background import Background

if TYPE_CHECKING:
    from torch.distributed import TCPStore

T = TypeVar("T")

_ANSWER_SECONDS = 3
_LINGER_SECONDS = 10
_POLL_SECONDS = 0.05


class Reporter:
    """This process's line to the board. It never waits long, and works without a board too."""

    def __init__(self) -> None:
        self.call = 1
        """Which of the calls that the ranks make together is under way, or is next."""
        # torchrun keeps its store when it restarts a job, and does not count every restart.
        self._attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._may_be_stale = bool(self._attempt)
        self._first: dict[int, Failure] = {}
        self._parent = os.getppid()
        self._background = Background() if has_launcher() else None
        self._store: TCPStore | None = None
        self._probe: socket.socket | None = None
        self._launcher_is_gone = False
        self._is_closed = False
        atexit.register(self._close)

    def name_attempt(self, name: str) -> None:
        """Name this attempt, as all ranks have agreed and as no earlier one was named."""
        if self._may_be_stale:
            self._attempt, self._may_be_stale = name, False

    def launcher_has_ended(self) -> bool:
        return has_launcher() and (self._launcher_is_gone or os.getppid() != self._parent)

    def first_failure(self) -> Failure | None:
        call, may_be_stale = self.call, self._may_be_stale
        first = self._ask(lambda board: board.first(call))
        if first is not None and not may_be_stale:
            self._first[call] = first
        return self._first.get(call)

    def post(self, failure: Failure) -> Failure:
        """The first failure, which is this one unless another came before."""
        call = self.call
        if call not in self._first:
            self._first[call] = self._ask(lambda board: board.post(failure, call)) or failure
        return self._first[call]

    def last_words(self, failure: Failure, *, is_shown: bool = False) -> None:
        """Have one rank show the failure. After this the process may exit."""
        is_ours = self._ask(FailureBoard.claim_message)
        if is_ours is None:
            # With no board, rank 0 speaks for all; or rank 1, since the board was rank 0's.
            speakers = ("0", "1") if first_rank_hosts_store() else ("0",)
            is_ours = not failure.is_second_hand or os.environ.get("RANK", "0") in speakers
        if is_ours:
            if not is_shown:
                failure.show()
            self._ask(FailureBoard.mark_shown)
        # A launcher ends all ranks when one exits, so none may exit before the message is out.
        self._wait_until(FailureBoard.is_shown, _ANSWER_SECONDS)
        self._ask(lambda board: board.count_leavers(1))
        if first_rank_hosts_store() and os.environ["RANK"] == "0":  # the board ends with this rank
            ranks = launched_ranks() or 1
            self._wait_until(lambda board: board.count_leavers() >= ranks, _LINGER_SECONDS)

    def _close(self) -> None:
        """Wait for the store's last answer, which would abort Python if it came in its shutdown."""
        self._is_closed = True
        if self._background is not None:
            with suppress(TimeoutError):
                self._background.call(lambda: None, _ANSWER_SECONDS)

    def _wait_until(self, condition: Callable[[FailureBoard], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._ask(condition) is False and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _ask(self, request: Callable[[FailureBoard], T]) -> T | None:
        """None without an answer. The store's own calls would wait for ever on a stopped host."""
        if self._background is None:
            return None
        from torch.distributed import TCPStore  # slow, so not within the time for an answer

        with suppress(OSError, RuntimeError):
            return self._background.call(
                lambda: None if self._is_closed else request(self._connected(TCPStore)),
                _ANSWER_SECONDS,
            )
        return None

    def _connected(self, store: "type[TCPStore]") -> FailureBoard:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # A bare socket tells first whether the host is there, since the store would go on trying.
        if self._probe is None or _is_closed(self._probe):
            try:
                self._probe = socket.create_connection((host, port), _ANSWER_SECONDS)
            except ConnectionRefusedError:
                # A launcher's store is up before its ranks are. Rank 0's may be yet to come.
                self._launcher_is_gone = not first_rank_hosts_store()
                raise
            self._probe.setblocking(False)
        if self._store is None:
            self._store = store(host, port, timeout=timedelta(seconds=_ANSWER_SECONDS))
        return FailureBoard(self._store, self._attempt)


def _is_closed(idle: socket.socket) -> bool:
    try:
        return not idle.recv(1)
    except BlockingIOError:
        return False
    except OSError:
        return True


@cache
def reporter() -> Reporter:
    """This process's one reporter."""
    return Reporter()
