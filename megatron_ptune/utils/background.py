"""Blocking calls on another thread, so that the caller can give up on them or take a signal."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """One call at a time. Unlike an executor's thread, this one does not keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def call(self, function: Callable[[], T], seconds: float | None = None) -> T:
        """Its result, or TimeoutError."""
        future: Future[T] = Future()
        self._calls.put((function, future))
        try:
            return future.result(seconds)
        finally:
            future.cancel()

    def _work(self) -> None:
        while True:
            function, future = self._calls.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
