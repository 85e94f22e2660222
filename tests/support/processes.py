"""Running the real program in real processes."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from megatron_ptune.cli import main

ROOT = Path(__file__).parents[2]
PTUNE = [sys.executable, "-m", "megatron_ptune"]

# A world that does dozens of jobs counts against the first test that needs it.
LARGE_WORLD_SECONDS = 600
waits_for_a_large_world = pytest.mark.timeout(LARGE_WORLD_SECONDS + 300)


def exit_status(*arguments):
    """Of `ptune ARGUMENTS`, run in this process."""
    with pytest.raises(SystemExit) as raised:
        main([str(argument) for argument in arguments])
    return raised.value.code


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def started(command, **options):
    """A process that ends with the block, as do its ranks, which would outlive its group."""
    with subprocess.Popen(command, **({"text": True, "cwd": ROOT} | options)) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                launcher = psutil.Process(process.pid)
                launcher.suspend()  # so that it starts no more
                kill_all([*launcher.children(recursive=True), launcher])


def run(command, timeout=240, input=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if input is not None:
        pipes["stdin"] = subprocess.PIPE
    with started(command, **(pipes | options)) as process:
        stdout, stderr = process.communicate(input, timeout)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_in_one_world(ranks, jobs, timeout=240):
    """Starting a world costs more than a tiny run does, so one does many: see worker.py.

    A world that hangs is returned as a failed one, so that its tests do not each wait for it again.
    """
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(jobs, file)
        file.flush()
        command = [*torchrun(ranks), "-m", "tests.support.worker", file.name]
        try:
            return run(command, timeout)
        except subprocess.TimeoutExpired as error:
            stderr = f"{(error.stderr or b'').decode(errors='replace')}\n{error}"
            return subprocess.CompletedProcess(command, -signal.SIGKILL, "", stderr)
