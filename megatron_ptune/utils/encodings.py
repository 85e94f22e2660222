"""Telling which encoding a text file is in."""

import codecs
import math
from itertools import islice
from typing import BinaryIO

import chardet
import regex
from chardet.registry import get_candidates

UTF_8 = "utf-8-sig"

_SAMPLE_SIZE = 200_000
_WIDE_SAMPLE_SIZE = 24  # a header's Latin letters show UTF-16, where a row's Chinese would not
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_BEYOND_ASCII = regex.compile(rb"[\x80-\xff]+")
# Text in a code page is mostly valid UTF-8 only by chance, in a few of a hundred stretches.
_MOSTLY, _SHARE_THAT_SHOWS_UTF_8 = 0.75, 0.2
# Fewer different bytes beyond ASCII fit many code pages, and the detector often picks a rare one.
_ENOUGH_LETTERS = 6
_LINES_TO_A_STRAY, _MIN_LINES = 100, 4
_NO_TEXT = regex.compile(r"[\x80-\x9f\ufffd]")
# A Latin word that goes on in another alphabet, or with a capital beyond ASCII.
_NO_WORD = regex.compile(r"[a-z][\p{Arabic}\p{Cyrillic}\p{Greek}\p{Hebrew}\p{Thai}À-ÖØ-Þ]")
# The lead in the detector's score that a reading needs. It shrinks with the root of the bytes,
# and is doubled for a rare code page.
_LEAD, _MAX_LEAD = 0.07, 0.04
# English with one or two kinds of curly quotes scores a little higher in some rare code pages.
_HEAD_START, _KINDS_OF_QUOTES = 1.05, 2


def encoding_of(content: BinaryIO, stated: str | None = None) -> str | None:
    """Returns the codec that reads a file, or None if that cannot be told.

    `stated` takes the detector's place, unless the file is plainly Unicode. So one setting serves a
    run whose other files are in UTF-8.
    """
    sample = _sample(content)
    stretches = _BEYOND_ASCII.findall(sample)
    shares = [len(x.decode(errors="ignore").encode()) / len(x) for x in stretches]
    has_wide_mark = sample.startswith(_WIDE_MARKS)
    if sample.startswith(codecs.BOM_UTF8) or set(shares) == {1}:
        return UTF_8
    if stated is not None and not has_wide_mark:
        return stated
    if _is_wide(sample):
        return next(iter(_scores(sample)), None)
    # The detector never names UTF-8 for a file with a damaged byte, and would garble all the rest.
    if sum(share >= _MOSTLY for share in shares) >= _SHARE_THAT_SHOWS_UTF_8 * len(shares):
        return UTF_8
    # A row that was pasted in as UTF-8 says nothing of the others.
    return _code_page([x for x in sample.splitlines(keepends=True) if not _reads(x, "utf-8")])


def _scores(sample: bytes) -> dict[str, float]:
    """Returns the detector's score for each encoding that can read the sample, the best first."""
    guesses = chardet.detect_all(
        sample.replace(b"<", b" "),  # so that a row's <meta charset> is not taken for the file's
        ignore_threshold=True,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )
    return {x["encoding"]: x["confidence"] for x in guesses if x["encoding"] is not None}


def _code_page(lines: list[bytes]) -> str | None:
    """Returns the detector's choice, if no code page that reads the lines otherwise comes near."""
    common: set[str] = {x.name for x in get_candidates(chardet.EncodingEra.MODERN_WEB)}
    sample = b"".join(_without_strays(lines, common))
    scores, beyond_ascii = _scores(sample), b"".join(_BEYOND_ASCII.findall(sample))
    readings = {name: sample.decode(name, "replace") for name in scores}
    letters = len(set(beyond_ascii))
    texts = [name for name in scores if not _NO_TEXT.search(readings[name])]
    worded = [name for name in texts if not _NO_WORD.search(readings[name])]
    choices = texts if letters >= _ENOUGH_LETTERS else [name for name in worded if name in common]
    if not choices:
        return None
    best = choices[0]
    lead = min(_MAX_LEAD, _LEAD / math.sqrt(len(beyond_ascii))) * (1 if best in common else 2)
    head_start = _HEAD_START if letters <= _KINDS_OF_QUOTES else 1

    def is_near(rival: str) -> bool:
        if best in common and rival not in common and len(beyond_ascii) > 2:
            return scores[rival] >= head_start * scores[best]
        return scores[rival] > scores[best] - lead

    near, whole = filter(is_near, worded if best in worded else texts), b"".join(lines)
    return best if len({whole.decode(x, "replace") for x in (best, *near)}) == 1 else None


def _without_strays(lines: list[bytes], code_pages: set[str]) -> list[bytes]:
    """Returns the lines without the few that alone would rule out one of the code pages.

    One damaged row would otherwise hand the whole file to another.
    """
    allowed = math.ceil(len(lines) / _LINES_TO_A_STRAY) if len(lines) >= _MIN_LINES else 0
    strays: set[bytes] = set()
    for name in code_pages:
        unread = list(islice((x for x in lines if not _reads(x, name)), allowed + 1))
        strays.update(unread if len(unread) <= allowed else ())
    return [line for line in lines if line not in strays] or lines


def _reads(line: bytes, encoding: str) -> bool:
    try:
        line.decode(encoding)
    except UnicodeError:
        return False
    return True


def _sample(content: BinaryIO) -> bytes:
    """Returns the first different lines that are not ASCII, or the start of UTF-16 and UTF-32."""
    block = content.read(_SAMPLE_SIZE)
    if _is_wide(block):
        return block[:_WIDE_SAMPLE_SIZE]
    lines: dict[bytes, None] = {}
    size = 0
    while block and size < _SAMPLE_SIZE:
        if not block.isascii():
            block += content.readline(_SAMPLE_SIZE)
            found = [line for line in block.splitlines(keepends=True) if not line.isascii()]
            lines |= dict.fromkeys(found)
            size += sum(map(len, found))
        block = content.read(_SAMPLE_SIZE)
    return b"".join(lines)


def _is_wide(start: bytes) -> bool:
    return start.startswith(_WIDE_MARKS) or b"\0" in start[:4]
