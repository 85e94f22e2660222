"""`ptune`, with one fault on one rank: `faulty FAULT RANK ARGUMENTS...`."""

import os
import resource
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from megatron_ptune.cli import main
from megatron_ptune.training import stopping
from megatron_ptune.training.train_step import TrainStep

FAULT_STEP = 5


def error():
    raise ValueError("a fault on purpose")


def full_disk():
    """From now on no file can grow past 2 kB, which the metrics have not reached."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def an_hour_passes():
    stopping.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)


def killed_in_save():
    sync = os.fsync

    def sync_or_die(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().name == "state.safetensors":
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    os.fsync = sync_or_die


if __name__ == "__main__":
    fault, rank, *arguments = sys.argv[1:]
    step = TrainStep.run

    def faulty_step(self, rows, number, *rest):
        if number == FAULT_STEP and os.environ["RANK"] == rank:
            globals()[fault]()
        return step(self, rows, number, *rest)

    TrainStep.run = faulty_step
    main(arguments)
