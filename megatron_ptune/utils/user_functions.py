"""Loading a function that a user names in a config or on the command line."""

import runpy
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from megatron_ptune.utils.errors import UserError


def load_function(name: str, setting: str) -> Callable[..., Any]:
    """Return the function that `name` gives as FILE.py:FUNCTION or MODULE:FUNCTION."""
    place, _, attribute = name.rpartition(":")
    if not (place and attribute):
        raise UserError(f"{setting} is {name!r}. Write it as FILE.py:FUNCTION or MODULE:FUNCTION.")
    try:
        if place.endswith(".py"):
            function = runpy.run_path(str(Path(place).expanduser())).get(attribute)
        else:
            function = resolve_name(name)
    except (Exception, SystemExit) as error:  # it is the user's code
        raise UserError(f"{setting}: {name} cannot be loaded ({error!r}). Mend it.") from error
    if not callable(function):
        raise UserError(f"{setting}: {place} has no function {attribute}. Check the name.")
    loaded: Callable[..., Any] = function
    return loaded


def function_file(name: str | None) -> str | None:
    """Returns the FILE.py of a function's name, if it has one."""
    place = (name or "").rpartition(":")[0]
    return place if place.endswith(".py") else None
