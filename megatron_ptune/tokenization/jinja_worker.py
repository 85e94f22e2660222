"""Renders a chat template, as a script in a process of its own: JSON in, JSON out.

Jinja's sandbox limits neither time nor memory, and one expression can take all of either.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

CPU_SECONDS = 0.5
_MEMORY_MB = 512
_MAX_CHARACTERS = 100_000


def _render(source: str, contexts: list[dict[str, Any]]) -> list[str]:
    """With the settings and names that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # the parent imports this file too

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = datetime.now().strftime
    _limit_this_process()
    template = environment.from_string(source)
    return [template.render(context) for context in contexts]


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _limit_this_process() -> None:
    """Processor time is counted, so a busy machine refuses nothing more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _MEMORY_MB * 2**20
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or limit < soft):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside C code
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        texts = _render(request["source"], request["contexts"])
    except ImportError:
        raise
    except MemoryError:
        return {"fault": f"needs more than {_MEMORY_MB} MB"}
    except Exception as error:  # a template can raise anything
        return {"fault": f"fails ({str(error)[:500]})"}
    if max(map(len, texts)) > _MAX_CHARACTERS:
        return {"fault": f"writes more than {_MAX_CHARACTERS:,} characters"}
    return {"texts": texts}


if __name__ == "__main__":
    print(json.dumps(_answer(json.load(sys.stdin))))
