"""Filling a template with a record's fields, and tokenising the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from megatron_ptune.data.records import Record
from megatron_ptune.data.rows import EXTERNAL
from megatron_ptune.specs.external import Attachment
from megatron_ptune.specs.template_syntax import Edge, Field, Marker, Part, Text
from megatron_ptune.tokenization.tokenizer import Tokenizer

_TextPart = Text | Field | Edge


@dataclass
class FilledTemplate:
    """The tokens before the answer, without the special tokens around them."""

    ids: list[int] = field(default_factory=list)
    tracked: list[tuple[int, int]] = field(default_factory=list)
    """For each token of the tracked field, how far into the field it is and its index in `ids`."""
    tracked_ends: list[int] = field(default_factory=list)
    """For each of those, the character of the field at which it ends."""
    attachments: list[Attachment] = field(default_factory=list)
    last_text: str = ""
    last_ids: list[int] = field(default_factory=list)
    """The text since the last marker, and its tokens: the answer continues them."""


class TemplateFiller:
    """Text between markers is tokenised whole: piece by piece, it would gain stray spaces."""

    def __init__(self, parts: Sequence[Part], splits: Sequence[int], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stretches: list[list[_TextPart]] = [[]]
        self._virtual_ids: list[list[int]] = []
        bounds = [0, *accumulate(splits)]
        for part in parts:
            if isinstance(part, Marker):
                start, stop = bounds[part.index : part.index + 2]
                self._virtual_ids.append([~k for k in range(start, stop)])
                self._stretches.append([])
            else:
                self._stretches[-1].append(part)
        self._virtual_ids.append([])

    def fill(self, record: Record, tracked_field: str | None) -> FilledTemplate:
        filled = FilledTemplate()
        for stretch, ids_after in self._stretches_of(record, filled.attachments):
            text, spans = "", []
            for part, value in zip(stretch, _texts(stretch, record), strict=True):
                if isinstance(part, Field) and part.name == tracked_field:
                    spans.append((len(text), len(text) + len(value)))
                text += value
            if spans:
                ids, token_ends = self._tokenizer.encode_with_ends(text)
            else:
                ids = self._tokenizer.encode(text) if text else []
            for start, end in spans:
                inside = [i for i, token_end in enumerate(token_ends) if start < token_end <= end]
                filled.tracked += enumerate(len(filled.ids) + index for index in inside)
                filled.tracked_ends += (token_ends[index] - start for index in inside)
            filled.ids += ids + ids_after
            filled.last_text, filled.last_ids = text, ids
        return filled

    def _stretches_of(
        self, record: Record, attachments: list[Attachment]
    ) -> Iterator[tuple[list[_TextPart], list[int]]]:
        """Each stretch of text, and the virtual tokens or attachment's positions that follow it."""
        for stretch, virtual_ids in zip(self._stretches, self._virtual_ids, strict=True):
            start = 0
            for index, part in enumerate(stretch):
                if isinstance(part, Field) and record.is_attachment(part.name):
                    attachments.append(record.attachment(part.name))
                    yield stretch[start:index], [EXTERNAL] * attachments[-1].positions
                    start = index + 1
            yield stretch[start:], virtual_ids


def _texts(stretch: list[_TextPart], record: Record) -> list[str]:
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


def _text(part: _TextPart, record: Record) -> str:
    if isinstance(part, Field):
        return record.text(part.name)
    return part.text if isinstance(part, Text) else ""
