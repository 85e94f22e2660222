"""The errors that end in a message instead of a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class PtuneError(Exception):
    """A run cannot go on, for a reason that the message explains."""

    exit_status = 1


class UserError(PtuneError):
    """A mistake in the config, data or command. The message names the place and the fix."""

    exit_status = 2


class NoTokenizerError(UserError):
    """A folder has none of a tokenizer's files."""


class DivergedError(PtuneError):
    """A run whose numbers are no longer finite. All of its ranks raise it together."""


class RunInterruptedError(PtuneError):
    """A signal or the time limit stopped the run. The same command resumes it."""

    exit_status = 75  # EX_TEMPFAIL


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest of `known`, or all of them if none is near."""
    names = sorted(known)
    folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"Known: {', '.join(names)}."


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_few(names: Sequence[str], shown: int = 3) -> str:
    """Returns the first names, and how many more there are."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def in_one_line(error: BaseException) -> str:
    """Returns the kind of an error's first cause, and the start of its message."""
    while error.__cause__ is not None:
        error = error.__cause__
    # Triton's own text starts with a place in the kernel's source.
    message = getattr(error, "error_message", None) or str(error)
    first_line = message.strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
