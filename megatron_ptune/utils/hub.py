"""`hf://` names, and what the hub's errors mean to a user."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_ptune.utils.errors import UserError

_SCHEME = re.compile("hf:/+")  # a path has only one of the slashes left


def hub_name(path: str | os.PathLike[str]) -> str | None:
    """Returns what follows `hf://`, or None for a path that does not start so."""
    scheme = _SCHEME.match(os.fspath(path))
    return None if scheme is None else os.fspath(path)[scheme.end() :]


@contextmanager
def explained_hub_errors(name: str) -> Iterator[None]:
    """Turns an error of the hub's, or of the way there, into one that names the likely fix."""
    from huggingface_hub import errors  # slow to import

    try:
        yield
    except (OSError, ValueError, errors.HTTPError, errors.EntryNotFoundError) as error:
        cause = next((x for x in str(error).splitlines() if x.strip()), type(error).__name__)
        raise UserError(
            f"hf://{name}: {cause.rstrip('.')}. Check the name and the network. To write, or to "
            "read what is private, set HF_TOKEN."
        ) from None
