"""The `ptune` command: arguments in, results and errors out."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import NoReturn

from megatron_ptune.cli.arguments import parse_arguments
from megatron_ptune.cli.layout_commands import command_for
from megatron_ptune.cli.output import flush_streams, prepare_streams
from megatron_ptune.parallel.failures import Failure, report_failure
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.specs.layout import LayoutError
from megatron_ptune.utils.errors import RunInterruptedError, UserError
from megatron_ptune.utils.logs import printable


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    prepare_streams()
    try:
        adopt_slurm_rank()
        options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        _run(options)
    except (Exception, KeyboardInterrupt) as error:
        if "RANK" not in os.environ:
            sys.exit(report_failure(error, _show))
        # The launcher signals the other ranks when one exits; let the message get out first.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        exit_status = report_failure(error, _show)
        flush_streams()
        # An orderly exit would wait for collectives that the other ranks will never join.
        os._exit(exit_status)
    finally:
        flush_streams()
    sys.exit(0)


def _run(options: Namespace) -> None:
    command = resolve_name(f"{__name__}.{options.command}")
    try:
        command(options)
    except LayoutError as error:
        has_nemo_keys = options.command.endswith(":predict") and options.config is not None
        spell = partial(command_for, has_nemo_keys=has_nemo_keys)
        raise UserError(error.describe(spell)) from None


def _show(failure: Failure) -> None:
    label = "" if failure.exit_status == RunInterruptedError.exit_status else "error: "
    with suppress(OSError):  # the exit status still tells
        print(label + printable(failure.message), file=sys.stderr, flush=True)
