"""Tokenised rows: with their answer, to learn from or score, and without it, to ask."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
"""Vocabulary ids. A negative id, `~k`, stands for the k-th virtual token of the row's task."""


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

    def __len__(self) -> int:
        return len(self.text) - 1 + (0 if self.source is None else len(self.source))

    @property
    def has_answer(self) -> bool:
        return self.answer_start < len(self.text)

    @property
    def target_positions(self) -> NDArray[np.int64]:
        """The positions whose next token is a target."""
        return np.flatnonzero(self.text[self.loss_start :] >= 0) + (self.loss_start - 1)


@dataclass(frozen=True, slots=True)
class Question:
    """A row up to its answer."""

    source: TokenIds | None
    text: TokenIds
    choices: dict[str, TokenIds]
    """If the answer must be one of some, the tokens that would follow `text` for each."""
    truncated: bool

    def __len__(self) -> int:
        lengths = [len(self.text), *map(len, self.choices.values())]
        return sum(lengths) + (0 if self.source is None else len(self.source))

    def continued(self, ids: list[int]) -> "Question":
        return replace(self, text=np.append(self.text, np.array(ids, np.int32)))
