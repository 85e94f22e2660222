"""The `ptune` command: arguments in, results and errors out."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from megatron_ptune.cli.arguments import parse_arguments
from megatron_ptune.console import printable
from megatron_ptune.errors import PtuneError
from megatron_ptune.parallel.failures import report_failure

_INTERRUPTED_BY_KEYBOARD = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        options.command(options)
    except PtuneError as error:
        _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        _fail("Interrupted.", _INTERRUPTED_BY_KEYBOARD)
    except Exception:
        where = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        _fail(f"Unexpected failure{where}.\n{traceback.format_exc().rstrip()}", 1)
    sys.exit(0)


def _fail(message: str, exit_status: int) -> NoReturn:
    exit_status = report_failure(message, exit_status, _show)
    if "RANK" in os.environ:
        # An orderly exit would wait for collectives that the other ranks will never join.
        sys.stdout.flush()
        os._exit(exit_status)
    sys.exit(exit_status)


def _show(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)
