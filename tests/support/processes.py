"""Running the real program in real processes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from megatron_ptune.cli import main

ROOT = Path(__file__).parents[2]
PTUNE = [sys.executable, "-m", "megatron_ptune"]


def exit_status(*arguments):
    """Of `ptune ARGUMENTS`, run in this process."""
    with pytest.raises(SystemExit) as raised:
        main([str(argument) for argument in arguments])
    return raised.value.code


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def run(command, timeout=240, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, **({"cwd": ROOT} | options)
    )


def run_in_one_world(ranks, jobs):
    """Starting a world costs more than a tiny run does, so one does many: see worker.py."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(jobs, file)
        file.flush()
        return run([*torchrun(ranks), "-m", "tests.support.worker", file.name])
