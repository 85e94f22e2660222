"""The folder for what can be made again: tokenised rows, speech, teachers' states, and so on."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from megatron_ptune.utils.atomic import atomic_write, explained_write_errors
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.permissions import OWNER

FileStamp = tuple[int, int] | None
"""A file's size and time, which is all that is looked at to tell that it is the same."""

ENTRY_PATHS = {
    "tokens": "{0}{1}.tokens",
    "speech": "speech/{0}/{1}.npy",
    "nemo": "nemo-{0}{1}",
    "tokenizers": "{0}{1}.tokenizer",
    "teacher": "teacher/{0}/{1}.safetensors",
    "reference": "reference/{0}/{1}.logprobs",
    "rows": "rows-{0}{1}",
    "outputs": "outputs/{0}/{1}.written",
}
"""For each kind of entry, given its key's first two digits and the rest."""

UNPACKED_MARKS = {"settings": ".settings", "weights": ".weights"}
"""The files that say which parts of an archive's folder are whole."""

CHECKSUM_BYTES = 4
_BLOCK_BYTES = 2**20


def cache_folder(chosen: str | None = None) -> Path:
    """Returns the cache's folder: the chosen one, `PTUNE_CACHE`, or the user's usual one."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron-ptune")
    return Path(chosen or os.environ.get("PTUNE_CACHE") or usual).expanduser()


def cache_key(*made_of: object) -> str:
    """Returns the key of an entry that is made of these values."""
    return hashlib.sha256(repr(made_of).encode()).hexdigest()[:32]


def entry_path(folder: Path, kind: str, key: str) -> Path:
    """Returns where an entry lies within the cache's folder."""
    return folder / ENTRY_PATHS[kind].format(key[:2], key[2:])


def entry_pattern(kind: str) -> Path:
    """Returns a pattern for all entries of a kind, within the cache's folder."""
    return Path(ENTRY_PATHS[kind].format("[0-9a-f]" * 2, "[0-9a-f]" * 30))


def make_private_folder(folder: Path) -> None:
    """Make a cache's folder, or one within it, closed to other users.

    Missing folders above the cache get the usual mode, since runs may come to lie in them.
    """
    spreads = (entry_pattern(kind).parent for kind in ENTRY_PATHS)
    patterns = [*(x for x in spreads if x.parts), entry_pattern("nemo"), entry_pattern("rows")]
    depth = next((len(x.parts) for x in patterns if folder.match(str(x))), 0)
    with explained_write_errors(folder):
        for path in reversed([folder, *folder.parents[:depth]]):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def new_entry(path: Path) -> Iterator[BinaryIO]:
    """Open a file of the cache, which appears whole or not at all, and only for its user."""
    make_private_folder(path.parent)
    with atomic_write(path, OWNER) as file:
        yield file


def read_entry(path: Path) -> bytes | None:
    """Returns what `write_entry` stored, or None if that is absent or damaged."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        verify_checksum(file)
        mark_used(path)
        return file.read()[:-CHECKSUM_BYTES]
    return None


def write_entry(path: Path, content: bytes) -> None:
    """Store a small entry, if the cache can be written: without it, a job is only slower."""
    with suppress(UserError), new_entry(path) as file:
        file.write(content)
        append_checksum(file)


def lock_path(entry: Path) -> Path:
    """Returns the lock file that an entry's writer holds."""
    return entry / ".lock" if entry.is_dir() else entry.with_suffix(".lock")


def file_stamp(path: str) -> FileStamp:
    """Returns a file's size and time of change; None if it cannot be read."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


@cache
def source_digest(module: str) -> str:
    """Returns a digest of a module's source, for keys that follow the code with no version."""
    spec = find_spec(module)
    assert spec is not None
    assert spec.origin is not None
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()


def mark_used(entry: Path) -> None:
    """Note that an entry was used, for `ptune cache prune`: many file systems keep no such time."""
    with suppress(OSError):
        os.utime(entry)


@contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Take a lock for the block, and yield whether it is held. Some file systems have none.

    It only saves work, since equal files may replace each other.
    Without `wait`, a lock that another process holds raises `filelock.Timeout`.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, mode=0o600, blocking=wait, fallback_to_soft=False))
            is_held = True
        except Timeout:
            raise
        except (OSError, NotImplementedError):  # the file system has no locks
            is_held = False
        yield is_held


def checksum_of(file: BinaryIO, *, left_out: int = 0) -> int:
    """Returns the CRC-32 of all but a file's last `left_out` bytes, at the speed of reading it."""
    size = file.seek(0, os.SEEK_END) - left_out
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
    return checksum


def append_checksum(file: BinaryIO) -> None:
    """End a file, which must be open for reading too, with the checksum of its content."""
    checksum = checksum_of(file)
    file.write(checksum.to_bytes(CHECKSUM_BYTES))
    file.flush()


def verify_checksum(file: BinaryIO) -> None:
    """Raise ValueError unless a file ends with its content's checksum, and go back to its start."""
    checksum = checksum_of(file, left_out=CHECKSUM_BYTES)
    if not file.tell() or file.read() != checksum.to_bytes(CHECKSUM_BYTES):
        raise ValueError("the file fails its checksum")
    file.seek(0)
