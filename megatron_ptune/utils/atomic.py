"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_ptune.utils.errors import UserError


class WriteError(UserError):
    """A file cannot be written, most often because its disk is full."""


@contextmanager
def explained_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"{path} cannot be written: {error.strerror}. Free some space or choose another "
            "folder, then run the command again."
        ) from None


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with explained_write_errors(path):
        try:
            with partial.open("wb") as file:
                yield file
                _sync_file(file)
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def refuse_to_replace(output: Path, *, force: bool) -> None:
    if output.exists() and not force:
        raise UserError(f"{output} exists. Choose another --output, or add --force to replace it.")


def remove_partials(path: Path) -> None:
    """What killed writers of `path` have left. Only for one who knows that no other is at work."""
    for partial in path.parent.glob(partials_of(path).name):
        partial.unlink()


def partials_of(path: Path) -> Path:
    """A pattern for the files that `atomic_write` fills on its way to `path`."""
    return path.with_name(f".{path.name}.*.partial")


def target_of(path: Path) -> Path:
    """What a partial file was to become. Any other file is itself."""
    if path.suffix != ".partial":
        return path
    return path.with_name(path.name[1:].rsplit(".", 2)[0])


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make a rename in the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """New files, through to the disk. Renaming the folder then makes them all appear at once."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
            _sync_file(file)
        sync_folder(path.parent)
    sync_folder(folder)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
