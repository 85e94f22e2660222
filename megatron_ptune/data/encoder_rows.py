"""Rows for a backbone that reads and does not write, such as BERT."""

from collections.abc import Sequence

import numpy as np

from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import Labels, Row, TokenIds, TokenizedInput


class TextEncoder(RowEncoder):
    """A row is one text, and its answer is a label."""

    def encode(self, record: Record) -> Row:
        texts, labels = [self.encode_input(record)], [self.answer(record) or ""]
        return labelled_row(self.task.name, record.origin, texts, labels)

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        filled = self._fill(record)
        if filled.attachments:
            raise BadRowError("has speech, which needs a T5 or GPT backbone.")
        ids, truncated = self._fit(filled, self.boundaries.source_closing)
        if max(ids) < 0:
            raise BadRowError("has no text. Fill in its fields.")
        return TokenizedInput(source=self._array(ids), truncated=truncated)


def labelled_row(
    task: str, origin: str, texts: Sequence[TokenizedInput], labels: Sequence[str]
) -> Row:
    ids = [text.source for text in texts if text.source is not None]
    return Row(
        task=task,
        origin=origin,
        source=np.concatenate(ids),
        truncated=any(text.truncated for text in texts),
        labels=Labels(tuple(map(len, ids)), texts[0].word_positions, tuple(labels)),
    )


def labels_of(row: Row) -> Labels:
    assert row.labels is not None
    return row.labels


def texts_of(row: Row) -> list[TokenIds]:
    assert row.source is not None
    return np.split(row.source, np.cumsum(labels_of(row).text_lengths)[:-1])
