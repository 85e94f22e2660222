"""One start of a job, with at most one fault."""

import multiprocessing
import signal
import subprocess
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.soak.faults import LAUNCHER
from tests.soak.rank import run_rank
from tests.support.processes import (
    PTUNE,
    handles,
    kill_all,
    srun_environments,
    started,
    started_ranks,
    wait_until,
)

_LIMIT_SECONDS = 180
_START_UP_SECONDS = 8  # for each rank, on a busy machine
_BRIEF_SECONDS = 0.5

_wait_until = partial(wait_until, seconds=_LIMIT_SECONDS)

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.soak.rank"])


@dataclass(frozen=True)
class Files:
    log: Path
    struck: Path
    """It exists once the fault has been injected."""
    filler: Path
    status: Path


def start_as_srun(arguments, ranks, fault, files):
    """The exit statuses of the ranks that the fault did not kill or leave stopped."""
    processes = []
    for rank, task in enumerate(srun_environments(ranks)):
        own_fault = fault if fault and fault.target == rank else None
        processes.append(_FORKS.Process(target=run_rank, args=(arguments, task, own_fault, files)))
        processes[-1].start()
    try:
        survivors = list(processes)
        if fault is not None:
            victim = processes[fault.target]
            _wait_until(lambda: files.struck.exists() or victim.exitcode is not None)
            if files.struck.exists() and (fault.kind == "KILL" or fault.is_silence):
                survivors.remove(victim)
            elif files.struck.exists() and fault.kind == "STOP":
                _continue_soon(psutil.Process(victim.pid))
        _wait_until(lambda: None not in [process.exitcode for process in survivors])
        return [process.exitcode for process in survivors]
    finally:
        for process in processes:
            process.kill()
            process.join()


def start_as_command(arguments, ranks, fault, files):
    """The same for `ptune` itself, imports and launcher included, with a fault in start-up."""
    command, earlier = [*PTUNE, *arguments, f"trainer.devices={ranks}"], _stamp(files.status)
    with started(command, stderr=subprocess.PIPE) as job:
        launcher = psutil.Process(job.pid)
        _wait_until(lambda: handles(job, signal.SIGTERM))
        is_a_child = ranks > 1 and fault.target != LAUNCHER
        if is_a_child:
            _wait_until(lambda: len(started_ranks(launcher)) == ranks)
        moment = time.monotonic() + fault.when * _START_UP_SECONDS * (1 if is_a_child else ranks)
        _wait_until(lambda: time.monotonic() > moment or _stamp(files.status) != earlier)
        workers = started_ranks(launcher)
        victim = workers[fault.target] if is_a_child else launcher
        try:
            fault.inject(victim.pid, files.filler)
            files.struck.touch()
            if fault.kind == "STOP" and fault.is_brief:
                _continue_soon(victim)
            # The pipe closes only when the last rank has ended, so an orphan is a timeout.
            files.log.write_text(job.communicate(timeout=_LIMIT_SECONDS)[1])
        finally:
            kill_all(workers)
    return [] if fault.kind == "KILL" and not is_a_child else [job.returncode]


def _continue_soon(process):
    _wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    time.sleep(_BRIEF_SECONDS)
    process.resume()


def _stamp(path):
    return path.stat().st_mtime_ns if path.exists() else None
