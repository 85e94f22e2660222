"""A labelled row as the token cache holds it: some bytes, and an entry of the index."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.data.answers import KnownAnswer
from megatron_ptune.data.records import Record, to_json
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import Continuation, Labels, Row

INDEX = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u4"),
        ("task", "<u4"),
        ("encoder_tokens", "<u4"),
        ("decoder_tokens", "<u4"),
        ("answer_tokens", "<u4"),
        ("longest_answer", "<u4"),
        ("other_answer_tokens", "<u4"),
        ("targets", "<u4"),
        ("unknown_tokens", "<u4"),
        ("external_tokens", "<u4"),
        ("truncated", "?"),
        ("is_earlier_turn", "?"),
        ("input_hash", "<u8"),  # of the fields' text, so it is the same for any backbone
        ("answer_hash", "<u8"),
        ("token_hash", "<u8"),
    ]
)
"""All that planning a run needs to know about a row. `offset` and `size` place its bytes."""


NO_PROMPT, CUT_TEXT = "no_prompt", "cut_text"
"""The baselines: nothing, or the teacher's text cut to the prompt's length."""


@dataclass(frozen=True, slots=True)
class TeacherFacts:
    """The teacher's answer to one row, what the prompt saves on it, and the baselines' scores."""

    answer: str
    tokens_saved: int
    cache_bytes_saved: int
    baselines: Mapping[str, tuple[float, int, int]]
    """For each: its summed KL divergence, its tokens that agree, and its targets."""
    bare_answer: str | None
    """What the backbone writes without the text. None if the teacher's answer is no test: it is
    cut off, empty or a quotation."""


@dataclass(frozen=True, slots=True)
class Example:
    """A tokenised row, with the record, the file and the answers that it came from."""

    row: Row
    record: Record
    """Only the fields that the row's input is made of."""
    file: str
    answers: tuple[str, ...]
    """All right ones."""
    teacher: TeacherFacts | None = None
    fields: Mapping[str, Any] | None = None
    """The whole row as its file has it, if that was asked for."""

    @property
    def answer(self) -> str | None:
        """The answer that is learned."""
        return next(iter(self.answers), None)

    def with_answer(self, answer_field: str | None) -> Record:
        answer = {} if answer_field is None else {answer_field: KnownAnswer(self.answer)}
        return replace(self.record, fields={**answer, **self.record.fields})


def serialize_row(
    record: Record, encoder: RowEncoder, whole: Mapping[str, Any] | None = None
) -> tuple[bytes, tuple[int, ...]]:
    """Returns a row's int32 tokens with the rest as JSON, and its index columns after `task`."""
    row, answers, inputs = encoder.encode(record), encoder.answers(record), encoder.inputs(record)
    ids = row.decoder_ids
    if row.encoder_ids is not None:
        ids = np.concatenate([row.encoder_ids, ids])
    tokens = ids.astype("<i4").tobytes()
    encoder_tokens = len(ids) - len(row.decoder_ids)
    labels = None if row.labels is None else astuple(row.labels)
    learned = _what_is_learned(row, encoder_tokens, labels) + encoder.unseen_text(record)
    answer_tokens = len(row.decoder_ids) - row.answer_start
    others = [len(x.ids) for x in row.continuations[1:]]
    continuations = [(x.ids.tolist(), x.reward) for x in row.continuations]
    learned += repr(continuations) if continuations else ""
    columns = (
        encoder_tokens,
        len(row.decoder_ids),
        answer_tokens,
        max([answer_tokens, *(stop - start for start, stop in row.earlier_answers)]),
        sum(others),
        row.num_targets,
        ids.tolist().count(encoder.tokenizer.unknown_id),
        sum(attachment.positions for attachment in row.attachments),
        row.truncated,
        row.is_earlier_turn,
        input_hash(row.task, encoder.identity(inputs, row)),
        _hash("".join(answers[:1]).encode()),
        _hash(learned.encode() + tokens),
    )
    attachments = [astuple(attachment) for attachment in row.attachments]
    rest = [record.origin, row.target_spans, answers, inputs, attachments, labels, continuations]
    rest += [] if whole is None else [to_json(whole)]
    return tokens + json.dumps(rest).encode(), columns


def input_hash(task: str, identity: Sequence[str]) -> int:
    """Returns the hash that is the same for all rows which ask a task the same."""
    return _hash("\0".join([task, *identity]).encode())


def deserialize_row(content: bytes, entry: np.void, task: str, file: str) -> Example:
    """Returns the example that `serialize_row` stored."""
    encoder_tokens, decoder_tokens = int(entry["encoder_tokens"]), int(entry["decoder_tokens"])
    ids = np.frombuffer(content, "<i4", encoder_tokens + decoder_tokens).astype(np.int32)
    rest = json.loads(content[ids.nbytes :])
    place, spans, answers, inputs, attachments, labels, continuations, *whole = rest
    row = Row(
        task=task,
        origin=f"{file}, {place}",
        encoder_ids=ids[:encoder_tokens] if encoder_tokens else None,
        decoder_ids=ids[encoder_tokens:],
        target_spans=tuple((start, stop) for start, stop in spans),
        answer_start=decoder_tokens - int(entry["answer_tokens"]),
        truncated=bool(entry["truncated"]),
        is_earlier_turn=bool(entry["is_earlier_turn"]),
        attachments=tuple(Attachment(*values) for values in attachments),
        labels=None if labels is None else Labels(*map(tuple, labels)),
        continuations=tuple(Continuation(np.array(x, np.int32), y) for x, y in continuations),
    )
    found = {attachment.name: attachment for attachment in row.attachments}
    record = Record(row.origin, inputs, found.__getitem__)
    return Example(row, record, file, tuple(answers), None, *map(json.loads, whole))


def _what_is_learned(row: Row, encoder_tokens: int, labels: tuple[Any, ...] | None) -> str:
    """Checkpoints hold a digest of this text. If it changed, their runs could not resume."""
    bounds = [bound for span in row.target_spans for bound in span]
    if bounds[-1:] == [len(row.decoder_ids)]:
        bounds.pop()
    targets = " ".join(map(str, bounds or [0]))
    digests = [attachment.digest for attachment in row.attachments]
    if labels is not None and not labels[-1]:
        labels = labels[:-1]
    return f"{row.task} {encoder_tokens} {targets} {digests} {labels}"


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


NO_ANSWER = _hash(b"")
"""The `answer_hash` of a row that has no right answer."""
