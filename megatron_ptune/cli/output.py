"""Results go to standard output, from the first rank."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from megatron_ptune.utils.atomic import refuse_to_replace
from megatron_ptune.utils.logs import is_first_rank


def print_result(text: str) -> None:
    if not is_first_rank():
        return
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader has all that it wants, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def free_output(options: Namespace) -> Path:
    path = Path(options.output).expanduser()
    refuse_to_replace(path, force=options.force)
    return path
