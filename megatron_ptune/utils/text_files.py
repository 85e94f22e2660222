"""Opening the text files that people and their editors write."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Self

import charset_normalizer

from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
}
_DAMAGE = (EOFError, OSError, UnicodeDecodeError, zlib.error)

_UNMARKED = ["utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be"]
# Of those that fit a file, the first is taken.
_ENCODINGS = ["utf_32", "utf_16", *_UNMARKED, "utf_8", "cp1252"]
_ASCII = bytes(range(128))
_BLOCK_SIZE = 1 << 16
_MOST_LINE_BYTES = 1 << 22
# What Windows-1252 text lacks, as UTF-8 decodes it: a valid character beyond ASCII, a whole word
# of other bytes (which is another script), or a byte that has no meaning in Windows-1252.
_NOT_WINDOWS_1252 = re.compile(
    "[^\x00-\x7f\udc80-\udcff]|[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]"
)


def open_binary(path: str | Path) -> io.BufferedReader:
    path = Path(path).expanduser()
    try:
        return path.open("rb")
    except FileNotFoundError:
        place = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise UserError(f"{path}: no such file{place}. Check the path.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped or not, with any line ends.

    Bytes that are damaged in a UTF-8 file become lone surrogates, for the caller to place.
    """

    def __init__(self, path: str | Path, remark: Callable[[str], None] | None = None) -> None:
        self._path = path
        self._remark = remark or (lambda text: logger.warning(f"{path} {text}"))
        self._file = open_binary(path)
        try:
            self._text = self._explained(self._open_text)
        except UserError:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, size: int = -1) -> str:
        return self._explained(self._text.read, size)

    def readline(self, size: int = -1) -> str:
        return self._explained(self._text.readline, size)

    def rewind(self) -> None:
        self._explained(self._text.seek, 0)

    def _open_text(self) -> io.TextIOWrapper:
        content: Any = self._file
        if not content.seekable():  # a config may come through a pipe
            content = io.BufferedReader(io.BytesIO(content.read()))
        if content.peek(2).startswith(_GZIP):
            content = gzip.GzipFile(fileobj=content)
        start = content.peek(8)
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise UserError(f"{self._path} is {kind}. Save it as text, plain or gzipped.")

        encoding = _encoding_of(_sample(content))
        content.seek(0)
        if encoding == "utf_8":
            return io.TextIOWrapper(content, "utf-8-sig", "surrogateescape")
        if encoding not in ("cp1252", None):
            return io.TextIOWrapper(content, encoding, "surrogatepass")
        self._require_windows_1252(content)
        self._remark("is not UTF-8, and is read as Windows-1252.")
        return io.TextIOWrapper(content, "cp1252")

    def _require_windows_1252(self, content: BinaryIO) -> None:
        """Nearly any bytes decode as Windows-1252, so a wrong choice would raise no error."""
        text = io.TextIOWrapper(content, "utf-8", "surrogateescape")
        line = 1
        while block := text.read(_BLOCK_SIZE) + text.readline(_MOST_LINE_BYTES):
            if not block.isascii() and (fault := _NOT_WINDOWS_1252.search(block)):
                line += block.count("\n", 0, fault.start())
                raise UserError(
                    f"{self._path}, line {line}: the file is not all UTF-8, nor all Windows-1252. "
                    "Save it as UTF-8."
                )
            line += block.count("\n")
        text.detach().seek(0)

    def _explained(self, action: Callable[..., Any], *arguments: int) -> Any:
        try:
            return action(*arguments)
        except _DAMAGE as error:
            raise UserError(f"{self._path} is damaged ({error}). Copy or save it again.") from None


def _encoding_of(sample: bytes) -> str | None:
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,  # an `encoding=` in a row says nothing of its file
        # Rows of emoji, symbols or code count as mess, so mess neither bars nor ranks a match.
        threshold=math.inf,
        steps=1,
        chunk_size=4,
    )
    # Most bytes of even length decode as UTF-16, but then not to a Latin first character.
    fitting = [
        match.encoding
        for match in matches
        if match.encoding not in _UNMARKED or "\0" < str(match)[0] <= "\xff"
    ]
    return min(fitting, key=_ENCODINGS.index, default=None)


def _sample(content: BinaryIO) -> bytes:
    """Ends with the first word beyond ASCII, so that damage after it is only its row's fault."""
    block = content.read(_BLOCK_SIZE)
    opening = block if block.isascii() else b""
    while block and block.isascii():
        block = content.read(_BLOCK_SIZE)
    block += content.read(_BLOCK_SIZE) + content.readline(_MOST_LINE_BYTES)
    ascii_size = len(block) - len(block.lstrip(_ASCII))
    # No encoding is in mid-character at a multiple of 4, after ASCII that ends no high surrogate.
    for end in range(ascii_size // 4 * 4 + 4, len(block), 4):
        if block[end - 1] < 0x80 and block[end - 2] < 0xD8:
            return opening + block[:end]
    return opening + block


def is_valid_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json_object(path: Path) -> dict[str, Any]:
    with TextFile(path) as file:
        try:
            content = json.loads(file.read())
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Fetch it again.")
    return content


def with_nulls(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
