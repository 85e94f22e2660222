"""The signals with which people and schedulers ask a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    # Only the main thread may handle signals; on another, they stay the caller's.
    ours = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in ours}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
