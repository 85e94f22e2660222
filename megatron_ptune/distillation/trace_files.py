"""The teacher's traces in the cache: a file for each block of rows, read a row at a time."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_ptune.distillation.traces import Trace
from megatron_ptune.utils.atomic import explained_write_errors, write_atomically
from megatron_ptune.utils.cache import file_lock, lock_path, mark_used
from megatron_ptune.utils.errors import PtuneError


@dataclass(frozen=True, slots=True)
class StoredTrace:
    path: Path
    start: int
    stop: int
    text: str
    is_cut: bool
    input_tokens: int

    def read(self) -> Trace:
        try:
            with safe_open(self.path, "np") as file:
                tokens = file.get_slice("tokens")[self.start : self.stop]
                states = file.get_slice("states")[self.start : self.stop]
        except OSError:
            raise PtuneError(f"{self.path} has left the cache. Run the command again.") from None
        return Trace(tokens, states, self.text, self.is_cut, self.input_tokens)


def find_traces(path: Path) -> list[StoredTrace] | None:
    with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
        rows = json.loads(file.get_tensor("rows").tobytes())
        mark_used(path)
        return [StoredTrace(path, *row) for row in rows]
    return None


def store_traces(path: Path, traces: Sequence[Trace]) -> list[StoredTrace]:
    """Of the ranks that share a cache, the first to come writes."""
    with explained_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    spans = pairwise([0, *accumulate(len(trace.tokens) for trace in traces)])
    rows = [
        (*span, x.text, x.is_cut, x.input_tokens) for span, x in zip(spans, traces, strict=True)
    ]
    with file_lock(lock_path(path)):
        if found := find_traces(path):
            return found
        arrays = {
            "tokens": np.concatenate([trace.tokens for trace in traces]),
            "states": np.concatenate([trace.states for trace in traces]),
            "rows": np.frombuffer(json.dumps(rows).encode(), np.uint8),
        }
        write_atomically(path, save(arrays))
    return [StoredTrace(path, *row) for row in rows]
