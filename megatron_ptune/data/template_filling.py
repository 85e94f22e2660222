"""Filling a template with a record's fields, and tokenising the result."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.config.specs.template_syntax import (
    Edge,
    Field,
    Marker,
    Part,
    Text,
    present_parts,
)
from megatron_ptune.data.long_texts import overflow_at, without_overflow
from megatron_ptune.data.records import Record, TooLongError
from megatron_ptune.data.rows import EXTERNAL
from megatron_ptune.data.tokenization.tokenizer import Tokenizer


class _Occurrence(NamedTuple):
    """A place of the tracked field, in a text whose tokens begin at `first` among a row's."""

    first: int
    token_ends: Sequence[int]
    start: int
    end: int

    @property
    def tokens(self) -> list[int]:
        return [n for n, end in enumerate(self.token_ends) if self.start < end <= self.end]


@dataclass
class FilledTemplate:
    """The tokens before the answer, without the special tokens around them."""

    ids: list[int] = field(default_factory=list)
    occurrences: list[_Occurrence] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    last_text: str = ""
    last_ids: list[int] = field(default_factory=list)
    """The last text that was tokenised, and its real tokens: the answer continues them."""

    @property
    def tracked(self) -> list[tuple[int, int]]:
        """For each token of the tracked field, how far into it that is and its index in `ids`."""
        return [(far, x.first + n) for x in self.occurrences for far, n in enumerate(x.tokens)]

    @property
    def tracked_ends(self) -> list[int]:
        """For each of those, where in the field it ends: in characters, if that was a text."""
        return [x.token_ends[n] - x.start for x in self.occurrences for n in x.tokens]


class TemplateFiller:
    """The filler and tokeniser of one template.

    The text is tokenised whole, as if it had no markers: in pieces, it would gain spaces.

    With `splits_at_markers`, the text on each side of a marker is tokenised by itself.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        splits: Sequence[int],
        tokenizer: Tokenizer,
        *,
        splits_at_markers: bool,
        max_length: int,
    ) -> None:
        self._parts, self._tokenizer, self._max_length = parts, tokenizer, max_length
        self._splits_at_markers = splits_at_markers
        self._bounds = [0, *accumulate(splits)]

    def fill(
        self,
        record: Record,
        tracked_field: str | None,
        tokenized: Mapping[str, list[int]] | None = None,
    ) -> FilledTemplate:
        """Returns the record's tokens. `tokenized` has those of fields that are not to be read."""
        filled, stretch = FilledTemplate(), list[Part]()
        for part in present_parts(self._parts, record.has):
            if isinstance(part, Marker) and self._splits_at_markers:
                self._add_text(filled, stretch, record, tracked_field)
                filled.ids += self._virtual_ids(part)
            elif isinstance(part, Field) and tokenized and part.name in tokenized:
                self._add_text(filled, _without_last_space(stretch), record, tracked_field)
                ids = tokenized[part.name]
                if part.name == tracked_field:
                    ends = range(1, len(ids) + 1)
                    filled.occurrences.append(_Occurrence(len(filled.ids), ends, 0, len(ids)))
                filled.ids += ids
            elif isinstance(part, Field) and record.is_attachment(part.name):
                self._add_text(filled, stretch, record, tracked_field)
                filled.attachments.append(record.attachment(part.name))
                filled.ids += [EXTERNAL] * filled.attachments[-1].positions
            else:
                stretch.append(part)
                continue
            stretch = []
        self._add_text(filled, stretch, record, tracked_field)
        return filled

    def _add_text(
        self, filled: FilledTemplate, stretch: list[Part], record: Record, tracked_field: str | None
    ) -> None:
        text, spans, markers = "", [], []
        for part, value in zip(stretch, _texts(stretch, record), strict=True):
            if isinstance(part, Marker):
                markers.append((len(text), self._virtual_ids(part)))
            elif isinstance(part, Field) and part.name == tracked_field:
                value = without_overflow(value, self._max_length, self._tokenizer)
                spans.append((len(text), len(text) + len(value)))
            elif isinstance(part, Field) and overflow_at(value, self._max_length, self._tokenizer):
                raise TooLongError(
                    f"its {part.name!r} alone is longer than model.data.max_seq_length "
                    f"{self._max_length}. Make it the truncate_field; or shorten it, or raise the "
                    "limit."
                )
            text += value
        if spans or any(offset for offset, _ in markers):
            ids, ends = self._tokenizer.encode_with_ends(text)
        else:  # offsets take time to read
            ids, ends = self._tokenizer.encode(text), []
        filled.last_text, filled.last_ids = text, ids.copy()

        places = [(_tokens_before(offset, text, ends), virtual) for offset, virtual in markers]
        for index, virtual_ids in reversed(places):
            ids[index:index] = virtual_ids
            ends[index:index] = [0] * len(virtual_ids)  # in no field's span
        filled.occurrences += (_Occurrence(len(filled.ids), ends, *span) for span in spans)
        filled.ids += ids

    def _virtual_ids(self, marker: Marker) -> list[int]:
        start, stop = self._bounds[marker.index : marker.index + 2]
        return list(range(~start, ~stop, -1))


def _tokens_before(offset: int, text: str, ends: list[int]) -> int:
    """A token that lies across the offset comes after it, unless only its white space does."""
    if offset == 0:
        return 0
    index = bisect_right(ends, offset)
    if index < len(ends):
        start = ends[index - 1] if index else 0
        if text[start:offset].strip() and text[offset : ends[index]].isspace():
            return index + 1
    return index


def _without_last_space(stretch: list[Part]) -> list[Part]:
    """Words that are tokenised one by one bring their own."""
    if stretch and isinstance(stretch[-1], Text):
        return [*stretch[:-1], Text(stretch[-1].text.removesuffix(" "))]
    return stretch


def _texts(stretch: list[Part], record: Record) -> list[str]:
    """Each part's text, less the white space that a chat's turns drop."""
    texts = [_text(part, record) for part in stretch]
    for index, edge in enumerate(stretch):
        if not (isinstance(edge, Edge) and edge.strips):
            continue
        inwards = range(index + 1, len(stretch)) if edge.opens else reversed(range(index))
        for inner in inwards:
            texts[inner] = texts[inner].lstrip() if edge.opens else texts[inner].rstrip()
            if texts[inner] or isinstance(stretch[inner], Edge):
                break
    return texts


def _text(part: Part, record: Record) -> str:
    if isinstance(part, Field):
        return record.text(part.name)
    return part.text if isinstance(part, Text) else ""
