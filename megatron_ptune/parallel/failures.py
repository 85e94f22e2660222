"""One message for a failure, however many ranks meet it or suffer from it.

The ranks agree on the first failure through the launcher's key-value store, which outlives them
and, unlike a collective, needs nothing from a rank that is dead or busy.
"""

import json
import os
import re
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Self

from megatron_ptune.utils.errors import PtuneError, RunInterruptedError, UserError

if TYPE_CHECKING:
    from torch.distributed import Store

_PATIENCE = timedelta(seconds=5)
_LOST_CONTACT = re.compile(r"gloo.transport|Connection (closed|reset)|Timed out|NCCL.*timeout")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")
_MEMORY_ADVICE = (
    "If the weights had loaded, lower model.micro_batch_size (in decoding, "
    "inference.max_batch_size) or model.data.max_seq_length, or set "
    "model.activations_checkpoint_granularity=full. Otherwise raise "
    "model.tensor_model_parallel_size or model.pipeline_model_parallel_size, or set "
    "trainer.precision=bf16. `ptune check` estimates each rank's memory."
)


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int
    rank: str | None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        rank = os.environ.get("RANK")
        where = "" if rank is None else f" on rank {rank}"
        if isinstance(error, KeyboardInterrupt):
            error = RunInterruptedError("Stopped by SIGINT.")
        if isinstance(error, PtuneError):
            return cls(str(error), error.exit_status, rank)
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return cls(f"Out of memory{where}. {_MEMORY_ADVICE}", PtuneError.exit_status, rank)
        lost_contact = isinstance(error, RuntimeError) and _LOST_CONTACT.search(str(error))
        if rank is not None and lost_contact:
            detail = re.sub(r"^\[.*?\] *", "", str(error)).split(". ")[0].splitlines()[0]
            message = (
                f"Rank {rank} lost contact with another rank, which has died or was silent for "
                f"trainer.timeout seconds ({detail})."
            )
            return cls(message, PtuneError.exit_status, rank)
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"Unexpected failure{where}.\n{trace}", PtuneError.exit_status, rank)

    def as_error(self) -> PtuneError:
        kinds = {kind.exit_status: kind for kind in (UserError, RunInterruptedError)}
        return kinds.get(self.exit_status, PtuneError)(self.message)


class FailureBoard:
    def __init__(self, store: "Store") -> None:
        self._store = store
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._first, self._shown = f"ptune/{attempt}/first", f"ptune/{attempt}/shown"

    def first(self) -> Failure | None:
        if not self._store.check([self._first]):
            return None
        return Failure(**json.loads(self._store.get(self._first)))

    def post(self, failure: Failure) -> Failure:
        """The job's first failure, which is this one unless another came before."""
        posted = self._store.compare_set(self._first, "", json.dumps(asdict(failure)))
        return Failure(**json.loads(posted))

    def is_shown(self) -> bool:
        return self._store.check([self._shown])

    def mark_shown(self) -> None:
        self._store.set(self._shown, "")

    def wait_until_shown(self) -> None:
        self._store.wait([self._shown], _PATIENCE)


def has_launcher() -> bool:
    """Whether torchrun, our own launcher or, under srun, the first rank hosts a store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def first_failure(error: BaseException) -> Failure:
    failure = Failure.of(error)
    if board := _board():
        with suppress(RuntimeError):  # the launcher has gone, and its store with it
            return board.post(failure)
    return failure


def report_failure(error: BaseException, show: Callable[[Failure], None]) -> int:
    """Have one rank show the job's first failure, and return that failure's exit status."""
    first = first_failure(error)
    if board := _board():
        with suppress(RuntimeError):
            if first.rank == os.environ["RANK"] and not board.is_shown():
                show(first)
                board.mark_shown()
            # A launcher ends all ranks when one exits, so none may exit before the message is out.
            board.wait_until_shown()
            return first.exit_status
    show(first)
    return first.exit_status


@cache
def _board() -> FailureBoard | None:
    if not has_launcher():
        return None
    from torch.distributed import TCPStore

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        # A store would go on trying, noisily, to reach a launcher that has gone.
        socket.create_connection((host, port), _PATIENCE.total_seconds()).close()
        return FailureBoard(TCPStore(host, port, timeout=_PATIENCE))
    except (OSError, RuntimeError):
        return None
