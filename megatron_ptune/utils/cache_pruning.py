"""Listing and deleting the cache's entries. Other files in its folder are never touched."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import Timeout

from megatron_ptune.utils.cache import file_lock

_HEX = "[0-9a-f]"
_PATTERNS = {
    "tokens": (f"{_HEX * 32}.tokens", f".{_HEX * 32}.tokens.*.partial"),
    "speech": (f"speech/{_HEX * 2}/{_HEX * 30}.npy",),
    "nemo": (f"nemo-{_HEX * 32}",),
}
CACHE_KINDS = tuple(_PATTERNS)


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    size: int
    last_used: float


def list_entries(folder: Path) -> Iterator[CacheEntry]:
    for kind, patterns in _PATTERNS.items():
        for path in chain.from_iterable(map(folder.glob, patterns)):
            with suppress(FileNotFoundError):  # another process has just replaced or deleted it
                yield CacheEntry(kind, path, _size(path), path.stat().st_mtime)


def delete_entry(entry: CacheEntry) -> bool:
    """False for one that a job is writing. A job that has mapped a file can go on reading it."""
    lock = _lock_of(entry)
    if lock is None or not lock.exists():
        _delete(entry.path)
        return True
    try:
        with file_lock(lock, wait=False):
            _delete(entry.path)
            lock.unlink(missing_ok=True)
    except Timeout:
        return False
    return True


def _lock_of(entry: CacheEntry) -> Path | None:
    if entry.kind == "tokens":
        key = entry.path.name.lstrip(".").partition(".")[0]
        return entry.path.with_name(f"{key}.lock")
    return entry.path / ".lock" if entry.kind == "nemo" else None


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _delete(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # The marks that say it is unpacked go first, so that a half-deleted folder is not taken whole.
    for mark in (".weights", ".settings"):
        (path / mark).unlink(missing_ok=True)
    shutil.rmtree(path)
