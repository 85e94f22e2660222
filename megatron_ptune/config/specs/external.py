"""Inputs that are not text. A frozen encoder embeds them, and a task's projector trains on that.

Speech is the one kind so far. Nothing outside `speech/` knows more of it than these types.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.utils.cache import FileStamp

if TYPE_CHECKING:
    import torch


class BadAttachmentError(Exception):
    """What is wrong with an attachment, and the fix. It starts with the attachment's name."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """Some bytes of a file, which a row's field names."""

    name: str
    path: str
    offset: int
    size: int
    digest: str
    positions: int
    """How many of the row's positions its embeddings fill."""


class AttachmentFinder(Protocol):
    """A function from the name in a row's field to the bytes that it stands for."""

    consulted: dict[str, FileStamp]
    """Every file that an answer has depended on, present or not."""

    @property
    def signature(self) -> str:
        """Text that is the same for finders that look in the same places."""

    def __call__(self, name: str) -> Attachment: ...


class ExternalEncoder(Protocol):
    """A frozen encoder of attachments. Nothing is looked for or loaded until it is first used."""

    @property
    def width(self) -> int: ...

    @property
    def lasting_name(self) -> str:
        """A name that holds from any directory."""

    @property
    def fingerprint(self) -> str:
        """A digest of its weights, whatever their files' format."""

    def hold_to(self, fingerprints: set[str]) -> None:
        """Refuse weights with any other fingerprint: now, or if they are absent, on first use."""

    def whereabouts(self) -> str:
        """A sentence on which of its files are on this machine."""

    def fetch_weights(self) -> None:
        """Download the weights ahead of their use, when other ranks would wait for them."""

    def embed(self, attachment: Attachment, device: "torch.device") -> NDArray[np.float32]:
        """Returns the attachment's embeddings: [positions, width]."""
