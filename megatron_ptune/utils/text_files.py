"""Opening the text files that people and their editors write."""

import codecs
import gzip
import io
import json
import logging
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)

_GZIP = b"\x1f\x8b"
# UTF-32's marks come first, because one of them starts as UTF-16's does.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accent here and there. Whole words of such bytes are another script.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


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
    """UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped or not, with any line ends, read once.

    The first character beyond ASCII decides between UTF-8 and Windows-1252. Bytes that are
    damaged in a UTF-8 file become lone surrogates, for the caller to place.
    """

    def __init__(self, path: str | Path, remark: Callable[[str], None] | None = None) -> None:
        self._path, self._lines_read = path, 0
        self._remark = remark or (lambda text: logger.warning(f"{path} {text}"))
        self._file = open_binary(path)
        self._is_unicode: bool | None = None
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
        return self._decoded(self._explained(self._text.read, size))

    def readline(self, size: int = -1) -> str:
        return self._decoded(self._explained(self._text.readline, size))

    def _open_text(self) -> io.TextIOWrapper:
        file = self._file
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        start = content.peek(8)
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise UserError(f"{self._path} is {kind}. Save it as text, plain or gzipped.")
        encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "")
        if not encoding and start[:2].count(0) == 1:
            encoding = "utf-16-le" if start[0] else "utf-16-be"
        self._is_unicode = bool(encoding) or None
        encoding = encoding or "utf-8"
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        return io.TextIOWrapper(content, encoding, errors)

    def _explained(self, action: Callable[..., Any], *arguments: int) -> Any:
        try:
            return action(*arguments)
        except (EOFError, OSError, UnicodeDecodeError, zlib.error) as error:
            raise UserError(f"{self._path} is damaged ({error}). Copy or save it again.") from None

    def _decoded(self, text: str) -> str:
        if self._is_unicode or text.isascii():
            self._lines_read += text.count("\n")
            return text
        if self._is_unicode is None:
            decoded, undecoded = _DECODED.search(text), _UNDECODED.search(text)
            if not undecoded or (decoded and decoded.start() < undecoded.start()):
                self._is_unicode = True
                return self._decoded(text)
        if fault := _DECODED.search(text) or _NOT_WESTERN.search(text):
            line = self._lines_read + text.count("\n", 0, fault.start()) + 1
            raise UserError(
                f"{self._path}, line {line}: the file is not all UTF-8, nor all Windows-1252. "
                "Save it as UTF-8."
            )
        if self._is_unicode is None:
            self._is_unicode = False
            self._remark("is not UTF-8, and is read as Windows-1252.")
        self._lines_read += text.count("\n")
        return text.encode(errors="surrogateescape").decode("cp1252")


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
    return None if isinstance(value, float) and not math.isfinite(value) else value
