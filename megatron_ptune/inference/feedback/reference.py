"""The log-probabilities that a preference's answers had at the start, computed once and cached."""

import hashlib
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from megatron_ptune.config.specs.hyperparameters import BatchSizes, rows_in_a_microbatch
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.rows import NO_TOKENS, Continuation, Row
from megatron_ptune.inference.feedback.start import Start
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.inference.target_writer import LoadedBackbone
from megatron_ptune.utils.cache import cache_key, entry_path, read_entry, write_entry
from megatron_ptune.utils.errors import PtuneError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.progress_bar import RowProgress

logger = get_logger(__name__)

_ROWS_PER_BLOCK = 256


class Reference:
    """The `TargetWriter` of preferences. Every rank makes the same calls."""

    def __init__(self, task: TaskSpec, shared: LoadedBackbone) -> None:
        self._task, self._shared = task, shared
        self._start = Start.of(task, shared.parents.get(task.name))
        self._logprobs: dict[bytes, list[float]] = {}
        self._mismatched: dict[bytes, Continuation] = {}

    def prepare(self, split: str, rows: Examples, scored_in: BatchSizes | None) -> None:
        """Scores the rows' answers, and for KTO's training another row's answer after each."""
        count = counted(len(rows), f"{split} row")
        logger.info(f"{self._start.title} goes over {count} of {self._task.name}")
        # The order of hashes mixes a sorted file, and depends on no seed and no file's place.
        rows = rows.where(rows.column("token_hash").argsort(kind="stable"))
        needs_others = scored_in is None and len(rows[0].row.continuations) == 1
        previous = rows[-1].row
        with RowProgress(len(rows)) as progress:
            for first in range(0, len(rows), _ROWS_PER_BLOCK):
                block = list(rows.rows[first : first + _ROWS_PER_BLOCK])
                asked = block
                if needs_others:
                    asked = list(map(self._with_answer_of, block, [previous, *block]))
                    previous = block[-1]
                for row, scored, logprobs in zip(block, asked, self._scored(asked), strict=True):
                    self._logprobs.setdefault(_key(row), logprobs[: len(row.continuations)])
                    if needs_others:
                        other = scored.continuations[-1]._replace(reference=logprobs[-1])
                        self._mismatched[_key(row)] = other
                progress.advance(len(block))
        vars(self).pop("_predictor", None)

    def complete(self, example: Example) -> Example:
        row, key = example.row, _key(example.row)
        if key not in self._logprobs:
            return example
        pairs = zip(row.continuations, self._logprobs[key], strict=True)
        continuations = tuple(x._replace(reference=logprob) for x, logprob in pairs)
        row = replace(row, continuations=continuations, mismatched=self._mismatched.get(key))
        return replace(example, row=row)

    def written_rows(self, rows: Examples) -> Iterator[dict[str, Any]]:
        return iter(())

    def _with_answer_of(self, row: Row, other: Row) -> Row:
        room = self._task.row_format.max_seq_length - row.answer_start
        answer = Continuation(other.continuations[0].ids[:room], 0.0)
        return replace(row, continuations=(*row.continuations, answer))

    def _scored(self, rows: list[Row]) -> list[list[float]]:
        shared, rows = self._shared, list(map(self._start.row, rows))
        name = cache_key(self._identity, list(map(_key, rows)))
        path = entry_path(shared.cache_folder, "reference", name)
        # Nodes may have caches of their own.
        stored = shared.model.world.everyone.broadcast_object(read_entry(path))
        if stored is None:
            micro_rows = rows_in_a_microbatch(sum(map(len, rows)) / len(rows))
            scores = self._predictor.score(rows, micro_rows)
            for row, score in zip(rows, scores, strict=True):
                if not np.isfinite(score.logprobs).all():
                    problem = f"The backbone's output is not finite for {row.origin}."
                    raise PtuneError(f"{problem} Raise trainer.precision.")
            stored = np.concatenate([score.logprobs for score in scores]).astype("<f8").tobytes()
            if shared.model.world.is_leader:
                write_entry(path, stored)
        logprobs = iter(np.frombuffer(stored, "<f8").tolist())
        return [list(islice(logprobs, len(row.continuations))) for row in rows]

    @cached_property
    def _predictor(self) -> Predictor:
        shared, (task, prompt) = self._shared, (self._start.task, self._start.prompt)
        prompts = {task.name: prompt} if prompt else {}
        return Predictor(shared.model, shared.tokenizer, [task], prompts, shared.kv_cache_tokens)

    @cached_property
    def _identity(self) -> str:
        """A digest of all but the rows that decides the log-probabilities."""
        shared, task, runtime = self._shared, self._start.task, self._shared.model.stage.runtime
        arrays = sorted(self._start.prompt.items())
        digests = [(name, hashlib.sha256(array.tobytes()).digest()) for name, array in arrays]
        weights = shared.fingerprint, shared.backbone.architecture
        arithmetic = runtime.dtype, *astuple(runtime.weight_format)
        return cache_key(weights, arithmetic, digests, task.depth, task.global_keys)


def _key(row: Row) -> bytes:
    source = NO_TOKENS if row.encoder_ids is None else row.encoder_ids
    parts = [source, row.decoder_ids[: row.answer_start], *(x.ids for x in row.continuations)]
    content = repr(list(map(len, parts))).encode() + np.concatenate(parts).tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()
