"""The folder for what can be made again: tokenised rows, frames of speech and unpacked archives."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def cache_folder(chosen: str | None = None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron-ptune")
    return Path(chosen or os.environ.get("PTUNE_CACHE") or usual).expanduser()


@contextmanager
def alone(lock: Path) -> Iterator[bool]:
    """Whether the lock is held. It only saves work: without it, equal files replace each other."""
    with ExitStack() as held:
        is_held = False
        with suppress(OSError):
            fcntl.flock(held.enter_context(lock.open("ab")), fcntl.LOCK_EX)
            is_held = True
        yield is_held
