"""Recordings as an input. The package's interface is these functions."""

from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_ptune.config.specs.external import Attachment, AttachmentFinder, ExternalEncoder
from megatron_ptune.data.speech.audio import Recordings
from megatron_ptune.data.speech.whisper import WhisperEncoder
from megatron_ptune.utils.cache import file_stamp


def attachment_finder(folder: Path = Path(), shards: Sequence[str] = ()) -> AttachmentFinder:
    """Returns a finder that looks in any tar `shards`, or in `folder` and the working directory."""
    return Recordings(folder, shards)


def loose_file_finder(shards: Sequence[str]) -> Callable[[str], Attachment]:
    """Returns a finder that takes a name as a file if there is one, and else looks in `shards`."""
    loose, in_shards = Recordings(), Recordings(shards=shards)
    return lambda name: (loose if file_stamp(str(Path(name).expanduser())) else in_shards)(name)


def open_encoder(name: str, cache: Path) -> ExternalEncoder:
    """Returns the frozen speech encoder of that name, without loading its weights."""
    return WhisperEncoder(name, cache)


def looks_like_attachment(text: str) -> bool:
    """Returns whether a text names a recording, for an input that has no field to say so."""
    return text.lower().endswith((".wav", ".flac"))
