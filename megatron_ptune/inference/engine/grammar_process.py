"""Our side of `grammar_worker.py`: it starts the worker, and recovers when a grammar kills it."""

import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle

from megatron_ptune.config.specs.sampling_params import Grammar
from megatron_ptune.inference.engine import grammar_worker
from megatron_ptune.inference.engine.grammar_worker import (
    MAX_MEGABYTES,
    MAX_SECONDS,
    SECONDS_PER_TOKEN,
    Job,
    Reply,
)
from megatron_ptune.utils.errors import PtuneError

_DEATHS: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {MAX_SECONDS} s, or {SECONDS_PER_TOKEN} s a token",
    -signal.SIGABRT: f"it needs more than {MAX_MEGABYTES} MB",
    -signal.SIGSEGV: "its parts or references are nested too deeply",
}


@dataclass(frozen=True, eq=False)
class GrammarAnswer:
    """An answer under a grammar. Its tokens are enough to bring a new worker to its state."""

    grammar: Grammar
    tokens: list[int] = field(default_factory=list)
    number: int = field(default_factory=count().__next__)


class GrammarProcess:
    """A worker for one vocabulary. It ends with this object."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces, self._lock = pieces, threading.Lock()
        self._worker: _Worker | None = None

    def start(self) -> None:
        """Build the vocabulary in the background, so that the first grammar need not wait."""
        with self._lock:
            self._worker = self._worker or _Worker(self._pieces)

    def next_tokens(
        self, answers: Sequence[GrammarAnswer], kept: Sequence[GrammarAnswer] = ()
    ) -> list[Reply]:
        """Returns what each answer may go on with, or what is wrong with its grammar.

        The worker forgets any other answers, unless they are `kept`.
        """
        with self._lock:
            try:
                with suppress(OSError, EOFError):  # something else may have killed an idle worker
                    return self._ask(answers, kept)
                return self._ask(answers, kept)
            except (OSError, EOFError) as error:
                raise PtuneError(f"The process for grammars cannot run: {error!r}.") from None

    def _ask(self, answers: Sequence[GrammarAnswer], kept: Sequence[GrammarAnswer]) -> list[Reply]:
        # It is put back only if all goes well. After an interruption it would be out of step.
        worker, self._worker = self._worker or _Worker(self._pieces), None
        replies: dict[GrammarAnswer, Reply] = {}
        suspect = None
        while open_answers := [x for x in answers if x not in replies]:
            replies.update(zip(open_answers, worker.replies(open_answers, kept), strict=False))
            if (last := next((x for x in open_answers if x not in replies), None)) is None:
                break
            # Others may have taken the memory, so it gets one more try, first in a new fork.
            if (code := worker.replace_fork()) == -signal.SIGPROF or last is suspect:
                problem = _DEATHS.get(code, "llguidance fails on it") + ". Simplify it."
                alike = [x for x in open_answers if x.grammar == last.grammar and x not in replies]
                replies |= dict.fromkeys(alike, problem)  # or each would hold up the step in turn
            suspect = last
        self._worker = worker
        return [replies[answer] for answer in answers]


class _Worker:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", grammar_worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # a signal to the job is for the job to handle
            )
        weakref.finalize(self, _end, self._process)
        self._control.send(pieces)
        self._fork = self._new_fork()
        self._known: dict[int, int] = {}
        """How many tokens the fork has of each answer."""

    def replies(
        self, answers: Sequence[GrammarAnswer], kept: Sequence[GrammarAnswer]
    ) -> Iterator[Reply]:
        """Yields a reply for each answer, or for those before the one at which the fork dies."""
        jobs = list(map(self._job, answers))
        self._known = {x.number: self._known[x.number] for x in kept if x.number in self._known}
        self._known |= {answer.number: len(answer.tokens) for answer in answers}
        with suppress(OSError, EOFError):
            self._fork.send((jobs, set(self._known)))
            for _ in jobs:
                yield self._fork.recv()

    def replace_fork(self) -> int:
        """Returns the exit code of the fork that has died."""
        self._fork.close()
        code: int = self._control.recv()
        self._fork, self._known = self._new_fork(), {}
        return code

    def _job(self, answer: GrammarAnswer) -> Job:
        if answer.number in self._known:
            return answer.number, None, answer.tokens[self._known[answer.number] :]
        return answer.number, tuple(answer.grammar), answer.tokens  # it has none of our types

    def _new_fork(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return ours


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Kill the worker. Its fork ends by itself, when its connection closes."""
    process.kill()
    process.wait()
