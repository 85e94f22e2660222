"""Tokenised rows: with their answer, to learn from or score, and without it, to ask."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.external import Attachment
from megatron_ptune.data.replies.forms import ReplyForm

TokenIds = NDArray[np.int32]
"""Vocabulary ids. A negative id, `~k`, stands for the k-th virtual token of the row's task."""

Positions = NDArray[np.int64]

RawStates = NDArray[np.uint8]
"""Hidden states as bytes, a row for each, since NumPy has no bfloat16."""

EXTERNAL = np.iinfo(np.int32).min
"""The id of every position that an attachment's embeddings fill."""

NO_TOKENS: TokenIds = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class Labels:
    """The labels of a row for a backbone such as BERT, and the lengths of its texts."""

    text_lengths: tuple[int, ...]
    word_positions: tuple[int, ...]
    """Of each word's first token, if words are tagged."""
    names: tuple[str, ...]
    """The class, the tags, or the documents from the right one on."""
    second_starts: tuple[int, ...] = ()
    """If any text is a pair with two token types, each text's `second_start`."""


class Continuation(NamedTuple):
    """One of the judged answers that follow a row's input."""

    ids: TokenIds
    reward: float
    """In a preference, 1 for a good answer and 0 for a bad one."""
    draws: int = 1
    """How many of a group's sampled answers have these very tokens."""
    reference: float = 0.0
    """Its log-probability at the run's start."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """A tokenised row with its answer, to learn from or to score."""

    task: str
    origin: str
    encoder_ids: TokenIds | None
    """What the encoder reads, if the backbone has one."""
    decoder_ids: TokenIds = field(default_factory=lambda: NO_TOKENS)
    """What the decoder reads and predicts. Its last token is only predicted."""
    target_spans: tuple[tuple[int, int], ...] = ()
    """Starts and stops in `decoder_ids`, in order. The real tokens within them are the targets."""
    answer_start: int = 0
    """Where the answer starts in `decoder_ids`; its length if the task has no answer."""
    truncated: bool = False
    is_earlier_turn: bool = False
    """Whether it teaches more of the conversation whose own row is the last one before it."""
    attachments: tuple[Attachment, ...] = ()
    labels: Labels | None = None
    teacher_states: RawStates | None = None
    """In distillation, the teacher's final state at each target."""
    continuations: tuple[Continuation, ...] = ()
    """Answers that are learned from in place of its own, each from `answer_start` on."""
    mismatched: Continuation | None = None
    """Another row's answer, by which KTO estimates how far the task has moved."""

    def __len__(self) -> int:
        text = len(self.decoder_ids[:-1])
        if self.continuations:
            text = self.answer_start + sum(len(x.ids) - 1 for x in self.continuations)
        return text + (0 if self.encoder_ids is None else len(self.encoder_ids))

    def answered_with(self, ids: TokenIds) -> Self:
        """Returns the ordinary row that has this answer after its input."""
        text = np.append(self.decoder_ids[: self.answer_start], ids)
        spans = ((self.answer_start, len(text)),)
        return replace(self, decoder_ids=text, target_spans=spans, continuations=())

    @property
    def has_answer(self) -> bool:
        return self.answer_start < len(self.decoder_ids)

    @property
    def target_positions(self) -> Positions:
        """The positions of `decoder_ids` whose next token is a target."""
        is_target = np.zeros(len(self.decoder_ids), bool)
        for start, stop in self.target_spans:
            is_target[start:stop] = self.decoder_ids[start:stop] >= 0
        return np.flatnonzero(is_target[1:])

    @property
    def earlier_answers(self) -> tuple[tuple[int, int], ...]:
        """The spans of a conversation's learned turns before the last, if no input is learned."""
        spans = self.target_spans
        return spans[:-1] if spans and spans[-1][0] == self.answer_start else ()

    @property
    def num_targets(self) -> int:
        """What the loss is averaged over: tokens, words, or the row as a whole."""
        if self.labels is None:
            spans = (self.decoder_ids[max(1, start) : stop] for start, stop in self.target_spans)
            return sum(int(np.count_nonzero(ids >= 0)) for ids in spans)
        return len(self.labels.word_positions) or 1


@dataclass(frozen=True, slots=True)
class InputSequence:
    """One pass through the backbone, and the positions whose final states are wanted."""

    task: str
    encoder_ids: TokenIds | None
    decoder_ids: TokenIds
    outputs: Positions
    attachments: tuple[Attachment, ...] = ()
    second_start: int = 0
    """The position from which `decoder_ids` has the second token type; 0 if it never has."""
    shares_encoder: bool = False
    """Whether the sequence before it has the same `encoder_ids`, which are then computed once."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenizedInput:
    """A row up to its answer."""

    encoder_ids: TokenIds | None
    decoder_ids: TokenIds = field(default_factory=lambda: NO_TOKENS)
    choices: dict[str, TokenIds] = field(default_factory=dict)
    """If the answer must be one of some, the tokens that would follow `decoder_ids` for each."""
    truncated: bool = False
    attachments: tuple[Attachment, ...] = ()
    word_positions: tuple[int, ...] = ()
    """As in `Labels`."""
    words: tuple[str, ...] = ()
    spaced_words: str = ""
    """The text that `words` are from."""
    second_start: int = 0
    """As in `InputSequence`."""
    reply: ReplyForm | None = None
    """For a conversation, how to read the answer's reasoning and tool calls."""

    def __len__(self) -> int:
        return self.prompt_tokens + sum(map(len, self.choices.values()))

    @property
    def prompt_tokens(self) -> int:
        return len(self.decoder_ids) + (0 if self.encoder_ids is None else len(self.encoder_ids))

    def continued(self, ids: list[int]) -> Self:
        return replace(self, decoder_ids=np.append(self.decoder_ids, np.array(ids, np.int32)))
