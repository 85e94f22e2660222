"""A tokenised row."""

from dataclasses import dataclass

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

    def __len__(self) -> int:
        return len(self.text) - 1 + (0 if self.source is None else len(self.source))

    @property
    def has_answer(self) -> bool:
        return self.answer_start < len(self.text)

    @property
    def target_positions(self) -> NDArray[np.int64]:
        """The positions whose next token is a target."""
        return np.flatnonzero(self.text[self.loss_start :] >= 0) + (self.loss_start - 1)
