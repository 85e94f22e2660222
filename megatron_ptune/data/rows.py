"""Tokenised rows: with their answer, to learn from or score, and without it, to ask."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.speech.audio import Recording

TokenIds = NDArray[np.int32]
"""Vocabulary ids. A negative id, `~k`, stands for the k-th virtual token of the row's task."""

FRAME = np.iinfo(np.int32).min
"""The id of every position that a recording fills."""

NO_TOKENS: TokenIds = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class Labels:
    """What BERT's objectives know of a row. Its `source` is one text, or several in a row."""

    lengths: tuple[int, ...]
    words: tuple[int, ...]
    """The position of each word's first token, if words are tagged."""
    labels: tuple[str, ...]
    """The class, the tags, or the documents from the right one on."""


@dataclass(frozen=True, slots=True)
class Row:
    task: str
    origin: str
    source: TokenIds | None
    """What the encoder reads, if the backbone has one."""
    text: TokenIds
    """What the decoder reads and predicts. Its last token is only predicted."""
    loss_start: int
    """The real tokens of `text` from here on are targets."""
    answer_start: int
    """Where the answer starts in `text`; its length if the task has no answer."""
    truncated: bool = False
    recordings: tuple[Recording, ...] = ()
    marks: Labels | None = None

    def __len__(self) -> int:
        return len(self.text[:-1]) + (0 if self.source is None else len(self.source))

    @property
    def texts(self) -> list[TokenIds]:
        """Those that the `source` of a row with marks is made of."""
        assert self.source is not None
        assert self.marks is not None
        return np.split(self.source, np.cumsum(self.marks.lengths)[:-1])

    @property
    def targets(self) -> int:
        return len(self.target_positions) if self.marks is None else len(self.marks.words) or 1

    @property
    def has_answer(self) -> bool:
        return self.answer_start < len(self.text)

    @property
    def target_positions(self) -> NDArray[np.int64]:
        """The positions whose next token is a target."""
        return np.flatnonzero(self.text[self.loss_start :] >= 0) + (self.loss_start - 1)


@dataclass(frozen=True, slots=True)
class TokenizedInput:
    """A row up to its answer."""

    source: TokenIds | None
    text: TokenIds
    choices: dict[str, TokenIds]
    """If the answer must be one of some, the tokens that would follow `text` for each."""
    truncated: bool
    recordings: tuple[Recording, ...] = ()
    words: tuple[int, ...] = ()
    """As in `Labels`."""

    def __len__(self) -> int:
        lengths = [len(self.text), *map(len, self.choices.values())]
        return sum(lengths) + (0 if self.source is None else len(self.source))

    def continued(self, ids: list[int]) -> "TokenizedInput":
        return replace(self, text=np.append(self.text, np.array(ids, np.int32)))
