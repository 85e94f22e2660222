"""Opening the text files that people and their editors write."""

import codecs
import io
import json
import math
from pathlib import Path
from typing import Any, TextIO

from megatron_ptune.errors import UserError


def open_text(path: str | Path) -> TextIO:
    """Open UTF-8, or UTF-16 with a byte-order mark. Undecodable bytes become lone surrogates."""
    path = Path(path).expanduser()
    try:
        file = path.open("rb")  # only once, because a pipe cannot be read again
        if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return io.TextIOWrapper(file, encoding="utf-16", errors="surrogatepass")
        return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        place = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise UserError(f"{path}: no such file{place}. Check the path.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


def is_valid_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json_object(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        try:
            content = json.load(file)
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
