"""The signals with which people and schedulers ask a job to stop."""

import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megatron_ptune.utils.errors import RunInterruptedError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

_RETRY_SECONDS = 0.05

_postponed: list[int] = []


class StopNow(KeyboardInterrupt):
    """What a handler raises to stop at once, which no library's `except Exception` swallows."""


@contextmanager
def handling_stop_signals(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Has `handler` take the stop signals within the block.

    A handler's `StopNow` leaves the block as a RunInterruptedError.
    """
    receiver = _Receiver(handler)
    # Only the main thread may handle signals; on another, they stay the caller's.
    ours = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in ours}
    try:
        for number in ours:
            signal.signal(number, receiver.receive)
        yield
        resend_postponed_signal()  # its timer would find the earlier handler
    except StopNow as stop:
        raise RunInterruptedError(str(stop)) from None
    except Exception:
        if receiver.reason is None:
            raise
        # A library that is stopped half way may fail in its own clean-up.
        raise RunInterruptedError(receiver.reason) from None
    finally:
        receiver.close()
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class _Receiver:
    """Gives signals to a handler when that is safe, and sees that its `StopNow` is not lost."""

    def __init__(self, handler: Callable[[signal.Signals], None]) -> None:
        self.reason: str | None = None
        """The message of the last `StopNow`."""
        self._handler, self._outer_imports = handler, _imports_in_progress()
        self._was_dropped = self._is_closed = False

    def receive(self, number: int, _: object) -> None:
        if _imports_in_progress() > self._outer_imports:
            # An exception in the import of an extension, such as torch's, can crash the process.
            _postponed.append(number)
            threading.Timer(_RETRY_SECONDS, resend_postponed_signal).start()
            return
        try:
            if self._was_dropped:
                self._was_dropped = False
                raise StopNow(self.reason)
            self._handler(signal.Signals(number))
        except StopNow as stop:
            self.reason = str(stop)
            weakref.finalize(stop, self._raise_again, number)
            raise

    def close(self) -> None:
        self._is_closed = True

    def _raise_again(self, number: int) -> None:
        """Compiled code may clear any exception, and then this one has died within the block."""
        if not self._is_closed:
            threading.Timer(_RETRY_SECONDS, self._resend, [number]).start()

    def _resend(self, number: int) -> None:
        if not self._is_closed:
            self._was_dropped = True
            _send(number)


def resend_postponed_signal() -> None:
    """Sends again a signal that came during an import.

    A timer does this soon, for a caller who can wait.
    """
    with suppress(IndexError):
        _send(_postponed.pop(0))


def ignore_stop_signals() -> None:
    """Ignores the stop signals from now on."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _send(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _imports_in_progress() -> int:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(file == "<frozen importlib._bootstrap>" for file in files)
