"""Turning a whole file into packed tokens and their index, on several cores."""

import multiprocessing
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.external import AttachmentFinder
from megatron_ptune.data.readers.entries import Entry
from megatron_ptune.data.records import BadRowError, Problems, Record, task_of
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.row_storage import INDEX, serialize_row
from megatron_ptune.parallel.environment import usable_cores
from megatron_ptune.parallel.signals import ignore_stop_signals
from megatron_ptune.utils.cache import FileStamp
from megatron_ptune.utils.errors import PtuneError

Index = NDArray[np.void]

_ROWS_A_CHUNK = 1000
_CHARACTERS_A_CHUNK = 1_000_000
_CHUNKS_WORTH_A_WORKER = 4
_MAX_WORKERS = 16


@dataclass
class Chunk:
    """Some rows of a file. Their offsets count from the start of `content`."""

    content: bytearray = field(default_factory=bytearray)
    index: Index = field(default_factory=lambda: np.empty(0, INDEX))
    problems: Problems = field(default_factory=Problems)
    left_out: Counter[str] = field(default_factory=Counter)
    attached_files: dict[str, FileStamp] = field(default_factory=dict)


@dataclass(frozen=True)
class Preprocessor:
    """The settings by which a file's rows become tokens."""

    encoders: Mapping[str, RowEncoder]
    """Of the tasks whose rows are wanted from it. A row's index has its task's place here."""
    known_tasks: Mapping[str, str | None]
    """With their former names. Rows of the others among these are only counted."""
    file_task: str | None
    finder: AttachmentFinder
    columns: Sequence[str]
    encoding: str | None = None
    keeps_fields: bool = False
    """Whether each row is stored whole too, for a user's function to see."""

    @property
    def signature(self) -> str:
        signatures = [encoder.signature for encoder in self.encoders.values()]
        return repr(
            (signatures, self.file_task, tuple(self.columns), self.encoding, self.keeps_fields)
        )

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for x in self.encoders.values() for name in x.fields))

    def apply(self, entries: Iterable[Entry]) -> Chunk:
        chunk, index = Chunk(), []
        numbers = {task: number for number, task in enumerate(self.encoders)}
        for place, fields in entries:
            try:
                if isinstance(fields, BadRowError):
                    raise fields
                record = Record(place, fields, self.finder)
                task = task_of(record, self.known_tasks, self.file_task, self.encoders)
                if task in self.encoders:
                    encoder, whole = self.encoders[task], fields if self.keeps_fields else None
                    rows = [
                        serialize_row(x, encoder, whole) for x in encoder.learned_records(record)
                    ]
                    for content, columns in rows:
                        index.append((len(chunk.content), len(content), numbers[task], *columns))
                        chunk.content += content
                else:
                    chunk.left_out[task] += 1
            except BadRowError as problem:
                chunk.problems.add(place, problem)
        chunk.index = np.array(index, INDEX)
        chunk.attached_files, self.finder.consulted = self.finder.consulted, {}
        return chunk


def preprocess(
    entries: Iterator[Entry], preprocessor: Preprocessor, workers: int | None
) -> Iterator[Chunk]:
    """Yields a file's rows as chunks of tokens, in order, with only a few in memory at once."""
    workers = workers or min(_MAX_WORKERS, usable_cores())
    batches = _batches(entries)
    first = list(islice(batches, _CHUNKS_WORTH_A_WORKER))
    batches = chain(first, batches)
    if workers == 1 or len(first) < _CHUNKS_WORTH_A_WORKER:
        yield from map(preprocessor.apply, batches)
        return
    # Forked, because spawning would run the caller's script again.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _start_worker, (preprocessor, os.getpid())) as pool:
        pending: deque[Future[Chunk]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(_apply_in_worker, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        except BrokenProcessPool:
            raise PtuneError(
                "A process that was tokenising rows has died. If memory is short, lower "
                "model.data.memmap_workers."
            ) from None


def _batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        _, fields = entry
        if isinstance(fields, dict):
            size += sum(len(x) if isinstance(x, str) else len(str(x)) for x in fields.values())
        if len(batch) == _ROWS_A_CHUNK or size > _CHARACTERS_A_CHUNK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


_worker_preprocessor: Preprocessor


def _start_worker(preprocessor: Preprocessor, parent: int) -> None:
    global _worker_preprocessor
    _worker_preprocessor = preprocessor
    ignore_stop_signals()  # the parent decides when to stop
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A worker that outlived a killed parent would hold its locks for ever."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _apply_in_worker(entries: list[Entry]) -> Chunk:
    return _worker_preprocessor.apply(entries)
