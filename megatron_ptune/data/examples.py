"""Rows of tokenised files, as sequences that read a row only when it is asked for."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from megatron_ptune.data.row_storage import NO_ANSWER, Example, deserialize_row
from megatron_ptune.data.rows import Row
from megatron_ptune.data.token_cache import TokenizedFile

Numbers = NDArray[np.int64]

NO_TOKEN = np.iinfo(np.int32).max


class Examples(Sequence[Example]):
    """A selection of tokenised files' rows: those of `numbers`, or by default all."""

    def __init__(
        self,
        files: Sequence[TokenizedFile],
        numbers: Numbers | None = None,
        complete: Callable[[Example], Example] | None = None,
    ) -> None:
        self._files, self._complete = files, complete
        self._starts = np.cumsum([0, *(len(file.index) for file in files)])
        self._numbers = np.arange(self._starts[-1]) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, place: int) -> Example: ...

    @overload
    def __getitem__(self, place: slice) -> "Examples": ...

    def __getitem__(self, place: int | slice) -> "Example | Examples":
        if isinstance(place, slice):
            return self.where(place)
        number = self._numbers[place]
        file_number = int(self._starts.searchsorted(number, side="right")) - 1
        file = self._files[file_number]
        entry = file.index[number - self._starts[file_number]]
        start = int(entry["offset"])
        content = file.content[start : start + int(entry["size"])]
        example = deserialize_row(content, entry, file.summary.tasks[entry["task"]], file.path)
        return example if self._complete is None else self._complete(example)

    def __add__(self, other: "Examples") -> "Examples":
        if self and other and self._complete != other._complete:
            raise ValueError("Examples that are completed in different ways cannot be joined.")
        numbers = np.concatenate([self._numbers, other._numbers + self._starts[-1]])
        complete = self._complete if self else other._complete
        return Examples([*self._files, *other._files], numbers, complete)

    @property
    def rows(self) -> Sequence[Row]:
        return _Rows(self)

    def where(self, chosen: NDArray[Any] | slice) -> "Examples":
        return Examples(self._files, self._numbers[chosen], self._complete)

    def completed_by(self, complete: Callable[[Example], Example]) -> "Examples":
        """Returns examples that pass through `complete` when read. Their columns do not change."""
        return Examples(self._files, self._numbers, complete)

    def is_of(self, task: str) -> NDArray[np.bool_]:
        by_file = [np.empty(0, bool)]
        for file in self._files:
            is_the_task = np.array([name == task for name in file.summary.tasks], bool)
            by_file.append(is_the_task[file.index["task"]])
        return np.concatenate(by_file)[self._numbers]

    def of(self, task: str) -> "Examples":
        return self.where(self.is_of(task))

    def without_earlier_turns(self) -> "Examples":
        """Returns one example for each row of the files, without a conversation's extra rows."""
        return self.where(~self.column("is_earlier_turn").astype(bool))

    def column(self, name: str) -> NDArray[Any]:
        """Returns a field of `row_storage.INDEX`, for every row."""
        columns = [file.index[name] for file in self._files] or [np.empty(0, np.uint64)]
        return (columns[0] if len(columns) == 1 else np.concatenate(columns))[self._numbers]

    def decoder_block(self, start: int, width: int) -> NDArray[np.int32]:
        """Returns [rows, width] of the decoder's ids, with NO_TOKEN past a row's end."""
        block = np.empty((len(self), width), np.int32)
        lengths = self.column("decoder_tokens").astype(np.int64)
        skipped = self.column("encoder_tokens") + np.minimum(start, lengths)
        offsets = self.column("offset").astype(np.int64) + block.itemsize * skipped
        file_numbers = self._starts.searchsorted(self._numbers, side="right") - 1
        for number in np.unique(file_numbers):
            content = np.frombuffer(self._files[number].content, np.uint8)
            windows = sliding_window_view(content, block.itemsize * width)
            block[file_numbers == number] = windows[offsets[file_numbers == number]].view("<i4")
        block[start + np.arange(width) >= lengths[:, None]] = NO_TOKEN
        return block

    def total(self, name: str) -> int:
        return int(self.column(name).sum(dtype=np.int64))

    def lengths(self) -> NDArray[np.uint32]:
        """Returns each row's length in tokens, as `len(row)` does."""
        return self.column("encoder_tokens") + np.maximum(self.column("decoder_tokens"), 1) - 1

    def mean_length(self) -> float:
        return float(self.lengths().mean())

    def awaits_answer(self) -> NDArray[np.bool_]:
        """Whether each row has no answer yet."""
        return self.column("targets") == 0

    def rows_by_file(self) -> list[int]:
        return np.diff(np.sort(self._numbers).searchsorted(self._starts)).tolist()

    def distinct_answers(self) -> tuple["Examples", Numbers]:
        """Returns the first row with each answer, and its count: the most frequent first."""
        answered = self.where(self.column("answer_hash") != NO_ANSWER).without_earlier_turns()
        _, firsts, counts = np.unique(answered.column("answer_hash"), True, return_counts=True)
        order = np.lexsort((firsts, -counts))
        return answered.where(firsts[order]), counts[order]

    def digest(self) -> str:
        """Returns a digest of the tokens, the same for any file format, place or split."""
        return hashlib.sha256(self.column("token_hash").tobytes()).hexdigest()[:16]

    def summary(self) -> str:
        return f"{len(self):,} rows, {self.digest()}"


class _Rows(Sequence[Row]):
    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    @overload
    def __getitem__(self, place: int) -> Row: ...

    @overload
    def __getitem__(self, place: slice) -> Sequence[Row]: ...

    def __getitem__(self, place: int | slice) -> Row | Sequence[Row]:
        if isinstance(place, slice):
            return [example.row for example in self._examples[place]]
        return self._examples[place].row
