"""Rows for a backbone that reads and does not write: a class, a tag for each word, or a ranking."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from megatron_ptune.config.task import DOCUMENT, NEGATIVES, QUERY, Depth, TaskConfig
from megatron_ptune.data.framing import Framing
from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import NO_TOKENS, Labels, Row, TokenizedInput
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import counted


class ClassEncoder(RowEncoder):
    def encode(self, record: Record) -> Row:
        question = self.encode_question(record)
        return self._row(record, [question], [self.answer(record) or ""])

    def encode_question(
        self, record: Record, room: int = 0, choices: Sequence[str] = ()
    ) -> TokenizedInput:
        given = self._encode_input(record)
        if given.recordings:
            raise BadRowError("has speech, which needs a T5 or GPT backbone.")
        ids, truncated = self._fit(given, self._framing.source_closing)
        if max(ids) < 0:
            raise BadRowError("has no text. Fill in its fields.")
        return TokenizedInput(self._array(ids), NO_TOKENS, {}, truncated)

    def _row(self, record: Record, texts: Sequence[TokenizedInput], labels: Sequence[str]) -> Row:
        ids = [text.source for text in texts if text.source is not None]
        marks = Labels(tuple(map(len, ids)), texts[0].words, tuple(labels))
        truncated = any(text.truncated for text in texts)
        task = self._task.taskname
        return Row(
            task, record.origin, np.concatenate(ids), NO_TOKENS, 0, 0, truncated, marks=marks
        )


class TagEncoder(ClassEncoder):
    """Words and tags are lists, or texts with spaces between them."""

    @property
    def _tracked_field(self) -> str:
        return self.input_fields[0]

    def inputs(self, record: Record) -> dict[str, Any]:
        return {self._tracked_field: record.words(self._tracked_field)}

    def answer(self, record: Record) -> str:
        tags = record.words(self._task.answer_field or "")
        if any(tag.split() != [tag] for tag in tags):
            raise BadRowError("has a tag that is empty or has a space in it. Rename that tag.")
        return " ".join(tags)

    def encode(self, record: Record) -> Row:
        question, tags = self.encode_question(record), self.answer(record).split()
        if len(tags) != len(question.words):
            words = counted(len(question.words), "word")
            raise BadRowError(
                f"has {words} and {counted(len(tags), 'tag')}. Give one for each word."
            )
        return self._row(record, [question], tags)

    def encode_question(
        self, record: Record, room: int = 0, choices: Sequence[str] = ()
    ) -> TokenizedInput:
        words = record.words(self._tracked_field)
        given = self._encode_input(Record(record.origin, {self._tracked_field: " ".join(words)}))
        if not given.field_ends:
            raise BadRowError(f"has no word in {self._tracked_field!r}. Fill it in.")
        ids, _ = self._fit(replace(given, cuttable=[]), self._framing.source_closing)
        shift = len(self._input_prefix) + len(self._opening(given))
        # A word that the tokenizer drops is read at the next token, or at the last.
        starts = accumulate((len(word) + 1 for word in words[:-1]), initial=0)
        firsts = (min(bisect_right(given.field_ends, x), len(given.cuttable) - 1) for x in starts)
        places = tuple(shift + given.cuttable[first][1] for first in firsts)
        return TokenizedInput(self._array(ids), NO_TOKENS, {}, False, words=places)


class RankingEncoder(ClassEncoder):
    """A row is a query, its positive document and its negative ones, each a text of its own."""

    def __init__(
        self, task: TaskConfig, tokenizer: Tokenizer, framing: Framing, depth: Depth | None
    ) -> None:
        super().__init__(task, tokenizer, framing, depth)
        own = {"prompt_template": task.document_template, "truncate_field": DOCUMENT}
        self._documents = ClassEncoder(task.model_copy(update=own), tokenizer, framing, depth)

    @property
    def fields(self) -> list[str]:
        return [*super().fields, NEGATIVES]

    def inputs(self, record: Record) -> dict[str, Any]:
        return super().inputs(record) | {NEGATIVES: self._negatives(record)}

    def identity(self, inputs: dict[str, Any], row: Row) -> list[str]:
        return [inputs[QUERY]]

    def encode(self, record: Record) -> Row:
        documents = [self.answer(record) or "", *self._negatives(record)]
        texts = [self._documents.encode_question(Record("", {DOCUMENT: x})) for x in documents]
        return self._row(record, [super().encode_question(record), *texts], documents)

    def encode_question(
        self, record: Record, room: int = 0, choices: Sequence[str] = ()
    ) -> TokenizedInput:
        if record.has(DOCUMENT) and not record.has(self.input_fields[0]):
            return self._documents.encode_question(record)
        return super().encode_question(record)

    def _negatives(self, record: Record) -> list[str]:
        given = record.texts(NEGATIVES) if record.has(NEGATIVES) else []
        return [text.strip() for text in given if text.strip()]
