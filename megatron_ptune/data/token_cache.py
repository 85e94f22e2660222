"""Tokenised files on disk, named by a digest of all that decides their tokens, and memory-mapped.

An entry is one file: the rows' content, their index, a JSON summary, the summary's size, and a
checksum.
"""

import hashlib
import mmap
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel

from megatron_ptune.data.preprocessing import Preprocessor, preprocess
from megatron_ptune.data.readers import read_entries, refuse_pipe
from megatron_ptune.data.readers.entries import Reading
from megatron_ptune.data.readers.file_names import format_suffix, shown_name, split_part
from megatron_ptune.data.records import Problems
from megatron_ptune.data.row_storage import INDEX
from megatron_ptune.utils.atomic import WriteError, explained_write_errors
from megatron_ptune.utils.cache import (
    CHECKSUM_BYTES,
    FileStamp,
    append_checksum,
    cache_key,
    entry_path,
    file_lock,
    file_stamp,
    lock_path,
    make_private_folder,
    mark_used,
    new_entry,
    source_digest,
    verify_checksum,
)
from megatron_ptune.utils.cache_pruning import tidy_cache
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.text_files import open_binary

logger = get_logger(__name__)

_FOOTER_BYTES = 8
_SECONDS_PER_LINE = 10

TOKENIZING_MODULES = (
    "data.answer_tokens",
    "data.answers",
    "data.bad_answers",
    "data.conversation_source",
    "data.conversations",
    "data.nested_cells",
    "data.preprocessing",
    "data.readers",
    "data.readers.arrow_tables",
    "data.readers.conll",
    "data.readers.delimited",
    "data.readers.entries",
    "data.readers.file_names",
    "data.readers.headers",
    "data.readers.json_rows",
    "data.readers.workbook",
    "data.long_texts",
    "data.question_rows",
    "data.records",
    "data.row_storage",
    "data.rows",
    "data.template_filling",
    "data.token_cache",
    "config.specs.external",
    "config.specs.template",
    "config.specs.template_syntax",
    "data.speech.audio",
    "data.tokenization.chat_template",
    "data.tokenization.chat_turns",
    "data.tokenization.chat_writer",
    "data.tokenization.jinja_worker",
    "data.tokenization.omissions",
    "data.tokenization.reasoning",
    "data.tokenization.template_forms",
    "data.tokenization.tokenizer",
    "utils.encodings",
    "utils.prefixes",
    "utils.text_files",
)
"""An edit to one of these, or to a task's row encoder, makes new entries. No other edit does."""


class Summary(BaseModel):
    """What a cache entry says of its rows. It never names their file, which may have moved."""

    rows: int
    tasks: list[str]
    """Those that the index numbers."""
    known_tasks: dict[str, str | None]
    content_bytes: int
    first_problems: list[str]
    bad_rows: int
    left_out: dict[str, int]
    remarks: list[str]
    attached_files: dict[str, FileStamp]
    finder_signature: str

    def is_current(self, preprocessor: Preprocessor) -> bool:
        """Returns whether what the key leaves out, since few files depend on it, is unchanged."""
        has_other_rows = self.bad_rows or self.left_out
        if has_other_rows and self.known_tasks != preprocessor.known_tasks:
            return False
        if not self.attached_files:
            return True
        is_unchanged = all(file_stamp(name) == then for name, then in self.attached_files.items())
        return is_unchanged and self.finder_signature == preprocessor.finder.signature


class TokenizedFile:
    """One entry of the token cache, mapped into memory."""

    def __init__(self, path: str, entry: BinaryIO) -> None:
        """Raises ValueError if the entry is not whole."""
        self.path = shown_name(path)
        self.content = content = mmap.mmap(entry.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(content) - CHECKSUM_BYTES - _FOOTER_BYTES
        start = end - int.from_bytes(content[end : end + _FOOTER_BYTES])
        self.summary = summary = Summary.model_validate_json(content[max(0, start) : end])
        if summary.content_bytes + summary.rows * INDEX.itemsize != start:
            raise ValueError("the entry has another size than its summary states")
        self.index = np.frombuffer(content, INDEX, summary.rows, summary.content_bytes)


@dataclass(frozen=True)
class TokenCache:
    """The cache of tokenised files, which makes an entry when it is first asked for."""

    folder: Path
    workers: int | None = None
    """The processes that tokenise a large file; by default, one for each core up to 16."""

    def __post_init__(self) -> None:
        tidy_cache(self.folder)

    def open(self, path: str, preprocessor: Preprocessor) -> TokenizedFile:
        digest = _content_digest(path)
        code = [source_digest(f"megatron_ptune.{module}") for module in TOKENIZING_MODULES]
        key = cache_key(
            digest, format_suffix(path), split_part(path)[1], preprocessor.signature, code
        )
        entry = entry_path(self.folder, "tokens", key)
        if found := _read(path, entry, preprocessor):
            return found

        def write(file: BinaryIO) -> None:
            _write(file, path, preprocessor, self.workers)
            if _content_digest(path) != digest:
                raise UserError(f"{path} changed while it was being read. Run the command again.")

        with suppress(OSError, WriteError):
            make_private_folder(self.folder)
            with file_lock(lock_path(entry)):
                if found := _read(path, entry, preprocessor):  # whoever held the lock has made it
                    return found
                with new_entry(entry) as new:
                    write(new)
                with entry.open("rb") as made:
                    return TokenizedFile(path, made)
        logger.warning(
            f"{self.folder} is full or cannot be written, so {path} is tokenised for this start "
            "only. Set model.data.index_mapping_dir or PTUNE_CACHE to another folder."
        )
        scratch = Path(tempfile.gettempdir())
        with explained_write_errors(scratch), tempfile.TemporaryFile() as file:
            write(file)
            return TokenizedFile(path, file)


def _read(path: str, entry: Path, preprocessor: Preprocessor) -> TokenizedFile | None:
    with suppress(OSError, ValueError), entry.open("rb") as file:
        verify_checksum(file)
        found = TokenizedFile(path, file)
        if found.summary.is_current(preprocessor):
            mark_used(entry)
            return found
    return None


def _write(file: BinaryIO, path: str, preprocessor: Preprocessor, workers: int | None) -> None:
    problems, left_out, remarks = Problems(), Counter[str](), list[str]()
    attached_files: dict[str, FileStamp] = {}
    indexes, rows, last_line = [], 0, time.monotonic()
    columns, encoding = preprocessor.columns, preprocessor.encoding
    entries = read_entries(path, Reading(preprocessor.fields, columns, remarks.append, encoding))
    for chunk in preprocess(entries, preprocessor, workers):
        chunk.index["offset"] += file.tell()
        file.write(chunk.content)
        indexes.append(chunk.index)
        problems.extend(chunk.problems.shown, chunk.problems.count)
        left_out += chunk.left_out
        attached_files |= chunk.attached_files
        rows += len(chunk.index)
        if time.monotonic() > last_line + _SECONDS_PER_LINE:
            last_line = time.monotonic()
            logger.info(f"tokenising {shown_name(path)}: {rows:,} rows so far")
    summary = Summary(
        rows=rows,
        tasks=list(preprocessor.encoders),
        known_tasks=dict(preprocessor.known_tasks),
        content_bytes=file.tell(),
        first_problems=[text.encode(errors="backslashreplace").decode() for text in problems.shown],
        bad_rows=problems.count,
        left_out=left_out,
        remarks=remarks,
        attached_files=attached_files,
        finder_signature=preprocessor.finder.signature,
    )
    encoded = summary.model_dump_json().encode()
    file.writelines(index.tobytes() for index in indexes)
    file.write(encoded + len(encoded).to_bytes(_FOOTER_BYTES))
    append_checksum(file)


def _content_digest(name: str) -> str:
    path, _ = split_part(name)
    refuse_pipe(path)
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
