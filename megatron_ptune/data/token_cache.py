"""Tokenised files on disk, named by a digest of all that went into them, and memory-mapped.

An entry is one file: the rows' content, their index, a JSON summary, and the summary's size.
"""

import hashlib
import logging
import mmap
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel

import megatron_ptune
from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.data.preprocessing import INDEX, Recipe, tokenise
from megatron_ptune.data.readers import format_suffix, read_entries, refuse_pipe
from megatron_ptune.data.records import Problems
from megatron_ptune.speech.audio import Stamp, stamp
from megatron_ptune.utils.atomic import atomic_write, explained_write_errors, remove_partials
from megatron_ptune.utils.cache import alone, cache_folder
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import open_binary

logger = logging.getLogger(__name__)

_FOOTER_BYTES = 8
_SECONDS_PER_LINE = 10


class Summary(BaseModel):
    """It never names the file, which may have moved since."""

    rows: int
    content_bytes: int
    first_problems: list[str]
    bad_rows: int
    left_out: dict[str, int]
    remarks: list[str]
    audio_files: dict[str, Stamp]
    """The size and time of each, which is all that is looked at to tell that it is the same."""
    audio_places: str


class TokenizedFile:
    def __init__(self, path: str, entry: BinaryIO) -> None:
        """Raises ValueError if the entry is not whole."""
        self.path = path
        self.content = content = mmap.mmap(entry.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(content) - _FOOTER_BYTES
        start = end - int.from_bytes(content[end:])
        self.summary = summary = Summary.model_validate_json(content[max(0, start) : end])
        if summary.content_bytes + summary.rows * INDEX.itemsize != start:
            raise ValueError("the entry has another size than its summary states")
        self.index = np.frombuffer(content, INDEX, summary.rows, summary.content_bytes)


def open_tokenised(path: str, recipe: Recipe, data: DataConfig) -> TokenizedFile:
    digest = _content_digest(path)
    key = repr((digest, format_suffix(path), recipe.signature, _code_digest()))
    folder = cache_folder(data.index_mapping_dir)
    entry = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.tokens"
    if found := _read(path, entry, recipe):
        return found

    def write(file: BinaryIO) -> None:
        _write(file, path, recipe, data.memmap_workers)
        if _content_digest(path) != digest:
            raise UserError(f"{path} changed while it was being read. Run the command again.")

    if not _can_write(entry.parent):
        logger.warning(
            f"{entry.parent} cannot be written, so {path} is tokenised for this start only. Set "
            "model.data.index_mapping_dir or PTUNE_CACHE to another folder."
        )
        with explained_write_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            write(file)
            return TokenizedFile(path, file)
    with alone(entry.with_suffix(".lock")) as is_alone:
        if is_alone:
            remove_partials(entry)
        if found := _read(path, entry, recipe):  # whoever held the lock has made it
            return found
        with atomic_write(entry) as new:
            write(new)
        with entry.open("rb") as made:
            return TokenizedFile(path, made)


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return True
    return False


def _read(path: str, entry: Path, recipe: Recipe) -> TokenizedFile | None:
    with suppress(OSError, ValueError), entry.open("rb") as file:
        found = TokenizedFile(path, file)
        audio, places = found.summary.audio_files, found.summary.audio_places
        is_same = all(stamp(name) == then for name, then in audio.items())
        return found if not audio or (is_same and places == recipe.recordings.signature) else None
    return None


def _write(file: BinaryIO, path: str, recipe: Recipe, workers: int | None) -> None:
    problems, left_out, remarks = Problems(), Counter[str](), list[str]()
    audio_files: dict[str, Stamp] = {}
    indexes, rows, last_line = [], 0, time.monotonic()
    for chunk in tokenise(read_entries(path, recipe.fields, remarks.append), recipe, workers):
        chunk.index["offset"] += file.tell()
        file.write(chunk.content)
        indexes.append(chunk.index)
        problems.extend(chunk.problems.shown, chunk.problems.count)
        left_out += chunk.left_out
        audio_files |= chunk.audio_files
        rows += len(chunk.index)
        if time.monotonic() > last_line + _SECONDS_PER_LINE:
            last_line = time.monotonic()
            logger.info(f"tokenising {path}: {rows:,} rows so far")
    summary = (
        Summary(
            rows=rows,
            content_bytes=file.tell(),
            first_problems=[
                text.encode(errors="backslashreplace").decode() for text in problems.shown
            ],
            bad_rows=problems.count,
            left_out=left_out,
            remarks=remarks,
            audio_files=audio_files,
            audio_places=recipe.recordings.signature,
        )
        .model_dump_json()
        .encode()
    )
    file.writelines(index.tobytes() for index in indexes)
    file.write(summary + len(summary).to_bytes(_FOOTER_BYTES))
    file.flush()


def _content_digest(path: str) -> str:
    refuse_pipe(path)
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _code_digest() -> str:
    """Any other release makes entries of its own, so there is no version to remember to raise."""
    sources = sorted(Path(megatron_ptune.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
