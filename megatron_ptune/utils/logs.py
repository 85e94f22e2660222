"""Words for the person at the terminal: on standard error, from the first rank only."""

import os
import re
import sys

# With the controls of writing direction, which could reorder the text around them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Spell out control characters, so that quoted data cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    if is_first_rank():
        print(printable(message), file=sys.stderr, flush=True)


def notice(message: str) -> None:
    say(f"notice: {message}")
