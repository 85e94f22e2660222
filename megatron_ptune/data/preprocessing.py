"""Turning a whole file into packed tokens and their index, on several cores."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import astuple, dataclass, field
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.data.readers.entries import Entry
from megatron_ptune.data.records import BadRowError, Problems, Record, task_of
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.parallel.layout import usable_cores
from megatron_ptune.parallel.signals import STOP_SIGNALS
from megatron_ptune.speech.audio import Recordings, Stamp
from megatron_ptune.utils.errors import PtuneError

INDEX = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u4"),
        ("task", "<u4"),
        ("source_tokens", "<u4"),
        ("text_tokens", "<u4"),
        ("answer_tokens", "<u4"),
        ("targets", "<u4"),
        ("unknown_tokens", "<u4"),
        ("frames", "<u4"),
        ("truncated", "?"),
        ("input_hash", "<u8"),  # of the fields' text, so it is the same for any backbone
        ("answer_hash", "<u8"),
        ("token_hash", "<u8"),
    ]
)
"""All that planning a run needs to know about a row. `offset` and `size` place its content: the
source's and the text's int32 tokens, then JSON of [place, loss start, answer, input fields,
recordings, marks]."""

Index = NDArray[np.void]

_ROWS_A_CHUNK = 1000
_CHARACTERS_A_CHUNK = 1_000_000
_CHUNKS_WORTH_A_WORKER = 4
_MOST_WORKERS = 16


@dataclass
class Chunk:
    """Some rows of a file. Their offsets count from the start of `content`."""

    content: bytearray = field(default_factory=bytearray)
    index: Index = field(default_factory=lambda: np.empty(0, INDEX))
    problems: Problems = field(default_factory=Problems)
    left_out: Counter[str] = field(default_factory=Counter)
    audio_files: dict[str, Stamp] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """How a file's rows become tokens."""

    encoders: Mapping[str, RowEncoder]
    file_task: str | None
    wanted: Collection[str]
    """Rows of other known tasks are only counted."""
    recordings: Recordings

    @property
    def signature(self) -> str:
        encoders = [encoder.signature for encoder in self.encoders.values()]
        return repr((encoders, self.file_task, sorted(self.wanted)))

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
                record = Record(place, fields, self.recordings)
                task = task_of(record, self.encoders, self.file_task)
                if task in self.wanted:
                    content, facts = _pack(record, self.encoders[task])
                    index.append((len(chunk.content), len(content), numbers[task], *facts))
                    chunk.content += content
                else:
                    chunk.left_out[task] += 1
            except BadRowError as problem:
                chunk.problems.add(place, problem)
        chunk.index = np.array(index, INDEX)
        chunk.audio_files, self.recordings.consulted = self.recordings.consulted, {}
        return chunk


def tokenise(entries: Iterator[Entry], recipe: Recipe, workers: int | None) -> Iterator[Chunk]:
    """In order, with only a few chunks in memory at once."""
    workers = workers or min(_MOST_WORKERS, usable_cores())
    batches = _batches(entries)
    first = list(islice(batches, _CHUNKS_WORTH_A_WORKER))
    batches = chain(first, batches)
    if workers == 1 or len(first) < _CHUNKS_WORTH_A_WORKER:
        yield from map(recipe.apply, batches)
        return
    # Forked, because spawning would run the caller's script again.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _start_worker, (recipe, os.getpid())) as pool:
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


def _pack(record: Record, encoder: RowEncoder) -> tuple[bytes, tuple[int, ...]]:
    row, answer = encoder.encode(record), encoder.answer(record)
    inputs = encoder.inputs(record)
    ids = row.text if row.source is None else np.concatenate([row.source, row.text])
    tokens, listed = ids.astype("<i4").tobytes(), ids.tolist()
    source = len(ids) - len(row.text)
    sounds, marks = [own.digest for own in row.recordings], row.marks and astuple(row.marks)
    facts = (
        source,
        len(row.text),
        len(row.text) - row.answer_start,
        row.targets if row.marks else sum(id_ >= 0 for id_ in listed[source + row.loss_start :]),
        listed.count(encoder.tokenizer.unknown_id),
        sum(recording.frames for recording in row.recordings),
        row.truncated,
        _hash("\0".join([row.task, *encoder.identity(inputs, row)]).encode()),
        _hash((answer or "").encode()),
        _hash(f"{row.task} {source} {row.loss_start} {sounds} {marks}".encode() + tokens),
    )
    rest = [record.origin, row.loss_start, answer, inputs, [*map(astuple, row.recordings)], marks]
    return tokens + json.dumps(rest).encode(), facts


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _batches(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        if isinstance(fields := entry[1], dict):
            size += sum(len(x) if isinstance(x, str) else len(str(x)) for x in fields.values())
        if len(batch) == _ROWS_A_CHUNK or size > _CHARACTERS_A_CHUNK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


_worker_recipe: Recipe


def _start_worker(recipe: Recipe, parent: int) -> None:
    global _worker_recipe
    _worker_recipe = recipe
    for number in STOP_SIGNALS:  # the parent decides when to stop
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A worker that outlived a killed parent would hold its locks for ever."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _apply_in_worker(entries: list[Entry]) -> Chunk:
    return _worker_recipe.apply(entries)
