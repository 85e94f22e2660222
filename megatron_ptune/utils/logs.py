"""The package's log records: from the first rank only, and by default on standard error."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

# With the controls of writing direction, which could reorder the text around them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_shown: ContextVar[set[str] | None] = ContextVar("shown", default=None)


def is_first_rank() -> bool:
    """Returns whether this process is the one that logs and prints."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Returns text with control characters spelt out, so that data cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


THIS_RANK_ALONE = {"this_rank_alone": True}
"""As a record's `extra`: the first rank may not know of it, so whichever rank logs it shows it."""


def get_logger(name: str) -> logging.Logger:
    """Returns a logger that is filtered at the source, for the program's own handlers too."""
    logger = logging.getLogger(name)
    logger.addFilter(_printable_on_first_rank)
    return logger


def _printable_on_first_rank(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    if (shown := _shown.get()) is not None:
        if record.msg in shown:
            return False
        shown.add(record.msg)
    return is_first_rank() or hasattr(record, "this_rank_alone")


@contextmanager
def each_message_once() -> Iterator[None]:
    """Drops repeated records for a while, as when several runs are planned on the same rows."""
    token = _shown.set(set())
    try:
        yield
    finally:
        _shown.reset(token)


def log_to_console(logger: logging.Logger) -> None:
    """Show a logger's records on standard error, by default from INFO up."""
    logger.addHandler(_ConsoleHandler(logger))
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class _ConsoleHandler(logging.Handler):
    """It stays silent when the program's own logging writes to the console."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        if not self._is_shown_elsewhere(record):
            label = "notice: " if record.levelno >= logging.WARNING else ""
            # Looked up each time, since a progress bar redirects it.
            with suppress(OSError):  # a run outlives the reader of its log
                print(label + self.format(record), file=sys.stderr, flush=True)

    def _is_shown_elsewhere(self, record: logging.LogRecord) -> bool:
        handlers = list(self._logger.handlers)
        if self._logger.propagate:
            handlers += logging.root.handlers
        # A progress bar puts a proxy in the place of the stream that a handler was given.
        console = (sys.stdout, sys.stderr, getattr(sys.stderr, "rich_proxied_file", sys.stderr))
        return any(
            getattr(handler, "stream", None) in console and record.levelno >= handler.level
            for handler in handlers
        )
