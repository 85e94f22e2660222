"""Listing and deleting the cache's entries. Other files in its folder are never touched."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import Timeout

from megatron_ptune.utils.atomic import partials_of, target_of
from megatron_ptune.utils.cache import ENTRY_PATHS, UNPACKED_MARKS, file_lock, lock_path

_HEX = "[0-9a-f]"


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    size: int
    last_used: float


def list_entries(folder: Path) -> Iterator[CacheEntry]:
    """With the partial files that a killed job has left."""
    for kind, layout in ENTRY_PATHS.items():
        pattern = Path(layout.format(_HEX * 2, _HEX * 30))
        for path in chain(folder.glob(str(pattern)), folder.glob(str(partials_of(pattern)))):
            with suppress(FileNotFoundError):  # another process has just replaced or deleted it
                yield CacheEntry(kind, path, _size(path), path.stat().st_mtime)


def delete_entry(entry: CacheEntry) -> bool:
    """False for one that a job is writing. A job that has mapped a file can go on reading it."""
    lock = lock_path(target_of(entry.path))
    if not lock.exists():
        _delete(entry.path)
        return True
    try:
        with file_lock(lock, wait=False):
            _delete(entry.path)
            lock.unlink(missing_ok=True)
    except Timeout:
        return False
    return True


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _delete(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # The marks that say it is unpacked go first, so that a half-deleted folder is not taken whole.
    for mark in UNPACKED_MARKS.values():
        (path / mark).unlink(missing_ok=True)
    shutil.rmtree(path)
