"""The `ptune` command: arguments in, results and errors out."""

import atexit
import gc
import signal
from collections.abc import Sequence
from typing import NoReturn

from megatron_ptune.parallel.signals import STOP_SIGNALS

# Importing PyTorch and megatron-core makes millions, and collecting among them takes a second.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the `ptune` command, and exit with its status."""
    # A signal during the imports waits for its handler, and so gives the usual exit status.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # which spares the collection at the exit
    from megatron_ptune.cli.command_line import run_command_line

    run_command_line(arguments)
