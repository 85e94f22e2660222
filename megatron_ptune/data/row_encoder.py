"""From a record to a row: the template is filled, tokenised, framed and cut to length."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from megatron_ptune.config.task import SHAPING_KEYS, Depth, TaskConfig
from megatron_ptune.data.framing import Framing
from megatron_ptune.data.records import SPEECH, BadRowError, Record, TooLongError
from megatron_ptune.data.rows import FRAME, Row, TokenIds, TokenizedInput
from megatron_ptune.specs.template import Edge, Field, Marker, Text
from megatron_ptune.speech.audio import Recording
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import counted


@dataclass
class _Input:
    """The tokens before the answer."""

    ids: list[int] = field(default_factory=list)
    cuttable: list[tuple[int, int]] = field(default_factory=list)
    """For each token of the truncate field, how far into the field it is and its place in `ids`."""
    field_ends: list[int] = field(default_factory=list)
    """For each of those, the character of the field at which it ends."""
    recordings: list[Recording] = field(default_factory=list)
    last_text: str = ""
    last_ids: list[int] = field(default_factory=list)
    """The text since the last marker, and its tokens: the answer continues them."""


class RowEncoder:
    """Encodes one task's records. Without a `depth`, the template's markers are left out."""

    def __init__(
        self, task: TaskConfig, tokenizer: Tokenizer, framing: Framing, depth: Depth | None
    ) -> None:
        self._task, self.tokenizer, self._framing = task, tokenizer, framing
        parts = [
            Text(tokenizer.trust(part.text)) if isinstance(part, Text) else part
            for part in task.parts
            if depth == "input" or not isinstance(part, Marker)
        ]
        shaping = task.model_dump(include={"taskname", "answer_only_loss", *SHAPING_KEYS})
        self.signature = repr((shaping, framing, depth, tokenizer.digest))
        """Encoders with the same signature give the same rows."""
        self._answer_lead = self.answer_tail = ""
        if task.answer_field is not None:
            place = parts.index(Field(task.answer_field))
            self.answer_tail = "".join(p.text for p in parts[place + 1 :] if isinstance(p, Text))
            del parts[place:]
            # A space belongs to the word after it, so the input must not end with one.
            if parts and isinstance(last := parts[-1], Text):
                parts[-1] = Text(stripped := last.text.rstrip(" "))
                self._answer_lead = last.text[len(stripped) :]
        if task.is_chat:  # the chat format has its own BOS, and usually ends the turn itself
            ends_turn = set(tokenizer.encode(self.answer_tail)) & {*tokenizer.special_ids.values()}
            closing = () if ends_turn else framing.answer_closing
            self._framing = replace(framing, opening=(), answer_closing=closing)
        # A deep prompt stands before everything, BOS and the decoder's start included.
        prefix = [~k for k in range(task.total_virtual_tokens)]
        self._input_prefix = prefix if depth == "layers" else []
        self._text_prefix = prefix if depth in ("layers", "decoder") else []

        # Text between markers is tokenised whole: piece by piece, it would gain stray spaces.
        self._stretches: list[list[Text | Field | Edge]] = [[]]
        self._virtual_ids: list[list[int]] = []
        bounds = [0, *accumulate(task.virtual_token_splits)]
        for part in parts:
            if isinstance(part, Marker):
                self._virtual_ids.append([~k for k in range(*bounds[part.index : part.index + 2])])
                self._stretches.append([])
            else:
                self._stretches[-1].append(part)
        self._virtual_ids.append([])
        self.input_fields = list(dict.fromkeys(p.name for p in parts if isinstance(p, Field)))

    @property
    def fields(self) -> list[str]:
        return [*self.input_fields, *filter(None, [self._task.answer_field])]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those that end an answer: EOS, and any special token of the template after the answer."""
        tokenizer = self.tokenizer
        tail = set(tokenizer.encode(self.answer_tail)) & {*tokenizer.special_ids.values()}
        ends = (tokenizer.special.eos, *self._framing.answer_closing, *tail)
        return frozenset(id_ for id_ in ends if id_ is not None)

    @property
    def _tracked_field(self) -> str | None:
        """The one whose tokens `_Input` lists."""
        return self._task.truncate_field

    def inputs(self, record: Record) -> dict[str, Any]:
        """All of a record that its input is made of."""
        speech = {f"{name}_type": SPEECH for name in self.input_fields if record.is_speech(name)}
        return {name: record.text(name) for name in self.input_fields} | speech

    def identity(self, inputs: dict[str, Any], row: Row) -> list[str]:
        """What rows that ask the same thing have in common, whatever the backbone."""
        typed = (str(x) for name, x in sorted(inputs.items()) if f"{name}_type" not in inputs)
        return [*typed, *(recording.digest for recording in row.recordings)]

    def answer(self, record: Record) -> str | None:
        """Without white space at its ends, as a prediction is."""
        name = self._task.answer_field
        if name is None:
            return None
        if record.is_speech(name):
            raise BadRowError(f"the answer {name!r} is speech. Only an input can be.")
        if answer := record.text(name).strip():
            return answer
        raise BadRowError(f"the answer {name!r} is empty. Fill it in, or remove the row.")

    def encode(self, record: Record) -> Row:
        framing, given, answer_text = self._framing, self._encode_input(record), self.answer(record)
        answer = [] if answer_text is None else self._encode_answer(answer_text, given)
        if framing.has_encoder:
            source, truncated = self._fit(given, framing.source_closing)
            lead = [*self._text_prefix, *framing.decoder_opening]
            if len(lead) + len(answer) > framing.max_length:
                raise TooLongError(
                    f"its answer has {len(answer)} tokens, too many for model.data.max_seq_length "
                    f"{framing.max_length}. Shorten it, or raise the limit."
                )
        else:
            closing = framing.answer_closing if answer_text is None else ()
            source, (lead, truncated) = None, self._fit(given, closing, needed=len(answer))
        whole_text_is_learned = framing.has_encoder or not self._task.answer_only_loss
        row = Row(
            task=self._task.taskname,
            origin=record.origin,
            source=None if source is None else self._array(source),
            text=self._array(lead + answer),
            # A deep prompt's positions have no state to predict from.
            loss_start=len(self._text_prefix) + 1 if whole_text_is_learned else len(lead),
            answer_start=len(lead),
            truncated=truncated,
            recordings=tuple(given.recordings),
        )
        if max((lead + answer)[row.loss_start :], default=-1) < 0:
            raise BadRowError("has no token to learn. Give it more text.")
        return row

    def encode_question(self, record: Record, room: int, choices: Sequence[str]) -> TokenizedInput:
        """The record's answer is never read. The input is cut, if it can be, to leave `room`."""
        framing, given = self._framing, self._encode_input(record)
        answers = {choice: self._array(self._encode_answer(choice, given)) for choice in choices}
        if framing.has_encoder:
            source, truncated = self._fit(given, framing.source_closing)
            lead = self._array([*self._text_prefix, *framing.decoder_opening])
            return TokenizedInput(
                self._array(source), lead, answers, truncated, (*given.recordings,)
            )
        needed = max(map(len, answers.values()), default=1)
        wanted = needed if answers else min(room, framing.max_length // 2)
        text, truncated = self._fit(given, (), needed, wanted)
        return TokenizedInput(None, self._array(text), answers, truncated, (*given.recordings,))

    def _encode_input(self, record: Record) -> _Input:
        given = _Input()
        for stretch, virtual_ids in self._stretches_of(record, given.recordings):
            text, spans = "", []
            for part, value in zip(stretch, _filled(stretch, record), strict=True):
                if isinstance(part, Field) and part.name == self._tracked_field:
                    spans.append((len(text), len(text) + len(value)))
                text += value
            if spans:
                ids, token_ends = self.tokenizer.encode_with_ends(text)
            else:
                ids = self.tokenizer.encode(text) if text else []
            for start, end in spans:
                places = [i for i, token_end in enumerate(token_ends) if start < token_end <= end]
                given.cuttable += enumerate(len(given.ids) + place for place in places)
                given.field_ends += (token_ends[place] - start for place in places)
            given.ids += ids + virtual_ids
            given.last_text, given.last_ids = text, ids
        return given

    def _stretches_of(
        self, record: Record, recordings: list[Recording]
    ) -> Iterator[tuple[list[Text | Field | Edge], list[int]]]:
        """Each stretch of text, and the virtual tokens or the frames of speech that follow it."""
        for stretch, virtual_ids in zip(self._stretches, self._virtual_ids, strict=True):
            start = 0
            for place, part in enumerate(stretch):
                if isinstance(part, Field) and record.is_speech(part.name):
                    recordings.append(record.recording(part.name))
                    yield stretch[start:place], [FRAME] * recordings[-1].frames
                    start = place + 1
            yield stretch[start:], virtual_ids

    def _opening(self, given: _Input) -> tuple[int, ...]:
        """None if the template has its own BOS."""
        opening = self._framing.opening
        return () if next(((id_,) for id_ in given.ids if id_ >= 0), None) == opening else opening

    def _encode_answer(self, answer: str, given: _Input) -> list[int]:
        answer += self.answer_tail
        if self._framing.has_encoder:
            ids = self.tokenizer.encode(answer)
        else:
            # The input keeps the tokens that it will have at inference, where it stands alone.
            ids = self.tokenizer.encode(given.last_text + self._answer_lead + answer)
            known = len(given.last_ids)
            if ids[:known] == given.last_ids and len(ids) > known:
                ids = ids[known:]
            else:
                ids = self.tokenizer.encode(self._answer_lead + answer)
        return _closed(ids, self._framing.answer_closing)

    def _fit(
        self, given: _Input, closing: tuple[int, ...], needed: int = 0, wanted: int = 0
    ) -> tuple[list[int], bool]:
        """Frame the input, and say whether the end of its truncate field had to be cut.

        After it there is room for `needed` more tokens, and if possible for `wanted`.
        """
        opening, limit = self._opening(given), self._framing.max_length
        virtual = takewhile(lambda id_: FRAME < id_ < 0, given.ids)
        place = len(list(virtual)) if self._framing.opens_after_prompt else 0
        ids = _closed([*given.ids[:place], *opening, *given.ids[place:]], closing)
        if not ids:
            raise BadRowError("has no text before its answer. Fill in its other fields.")
        ids, lead = self._input_prefix + ids, len(self._input_prefix) + len(opening)
        excess = len(ids) + needed - limit
        if excess > len(given.cuttable):
            name = self._task.truncate_field
            fix = f"Cutting all of {name!r} is not enough" if name else "Set a truncate_field"
            raise TooLongError(
                f"is {counted(excess, 'token')} longer than model.data.max_seq_length {limit}. "
                f"{fix}; or shorten the row, or raise the limit."
            )
        excess = max(0, excess, len(ids) + wanted - limit)
        if not excess:
            return ids, False
        cut = {lead + place for _, place in heapq.nlargest(excess, given.cuttable)}
        return [id_ for place, id_ in enumerate(ids) if place not in cut], bool(cut)

    def _array(self, ids: list[int]) -> TokenIds:
        if max(ids) >= self._framing.vocab_size:
            raise BadRowError(
                f"has the token id {max(ids)}, but the backbone knows only "
                f"{self._framing.vocab_size} tokens. Set model.tokenizer to the one that it was "
                "trained with."
            )
        return np.array(ids, np.int32)


def _filled(stretch: list[Text | Field | Edge], record: Record) -> list[str]:
    """Each part's text."""
    texts = [
        p.text if isinstance(p, Text) else record.text(p.name) if isinstance(p, Field) else ""
        for p in stretch
    ]
    for place, edge in enumerate(stretch):
        if isinstance(edge, Edge) and edge.strips:
            for inner in range(place + 1, len(stretch)) if edge.opens else reversed(range(place)):
                texts[inner] = texts[inner].lstrip() if edge.opens else texts[inner].rstrip()
                if texts[inner] or isinstance(stretch[inner], Edge):
                    break
    return texts


def _closed(ids: list[int], closing: tuple[int, ...]) -> list[int]:
    """Add the closing tokens, unless the template has already written them."""
    return ids if tuple(ids[len(ids) - len(closing) :]) == closing else [*ids, *closing]
