"""A rank that has finished exits with status 0, whatever PyTorch's threads are still doing."""

import sys

import pytest

from tests.support.processes import run, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RANK = """
import os, signal, subprocess, sys, time
from pathlib import Path
from types import SimpleNamespace

import torch

from megatron_ptune.parallel.connection import connect
from megatron_ptune.parallel.watchdog import watchdog


class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(2)


def stall_the_store(everyone):
    time.sleep(1)  # the watchdog connects
    everyone.all_gather_object(None)
    os.kill(os.getppid(), signal.SIGSTOP)
    subprocess.Popen(["sh", "-c", f"sleep 1.5; kill -CONT {os.getppid()}"])
    time.sleep(0.5)  # the watchdog asks


def starve_gloo(everyone):
    os.sched_setaffinity(0, {core := min(os.sched_getaffinity(0))})
    threads = Path("/proc/self/task").iterdir()
    workers = [int(t.name) for t in threads if "gloo_runloop" in (t / "comm").read_text()]
    assert workers
    for worker in workers:
        os.sched_setaffinity(worker, {core})
        os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
    everyone.all_reduce_(torch.ones(1))


sys.modules["slow_shutdown"] = SlowShutdown()
with watchdog().watching(60):
    globals()[sys.argv[1]](connect(SimpleNamespace(accelerator="cpu", timeout_seconds=60)))
"""


@pytest.mark.parametrize("delay", ["stall_the_store", "starve_gloo"])
def test_a_late_thread_does_not_abort_the_shutdown(delay, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    ended = run([*torchrun(2), script, delay])
    assert ended.returncode == 0, ended.stderr
