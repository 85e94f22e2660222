"""A few faults in a row on one layout, each followed by a restart, on a small disk of its own."""

import random
import shutil
import subprocess
from contextlib import contextmanager

from tests.soak.faults import Fault
from tests.soak.starts import Files, start_as_command, start_as_srun
from tests.support.parity import LAYOUT_KEYS
from tests.support.runs import (
    KEEP,
    TPMLP,
    make_config,
    read_status,
    results,
    run_folder,
    write_config,
)

FAULTS_PER_TRIAL = 5
LAYOUTS = {"one rank": {}} | {key: {f"model.{key}": 2} for key in LAYOUT_KEYS}
SETTINGS = TPMLP | {
    "trainer.max_steps": 18,
    "trainer.val_check_interval": 3,
    f"{KEEP}.every_n_train_steps": 2,
}


def unbroken_results(scratch, backbone):
    expected = {}
    for layout in LAYOUTS:
        trial = Trial(layout, scratch, backbone, layout)
        assert set(trial.start(None)) == {0}, trial.files.log.read_text()
        expected[layout] = results(trial.config)
    return expected


class Trial:
    def __init__(self, seed, scratch, backbone, layout=None):
        self.seed, self.injected, self.problems, self.runs_compared = seed, [], [], 0
        self._generator = random.Random(seed)
        self._layout = layout or self._generator.choices(list(LAYOUTS), [3, 1, 1, 1])[0]
        self._ranks = 2 if LAYOUTS[self._layout] else 1
        folder = scratch / str(seed)
        self._disk = disk = folder / "disk"
        places = {
            "exp_manager.explicit_log_dir": str(disk / "run"),
            "model.data.index_mapping_dir": str(disk / "cache"),
        }
        self.config = make_config(folder, backbone, SETTINGS | LAYOUTS[self._layout] | places)
        self._arguments = ["train", "--config", write_config(folder, self.config)]
        self.files = Files(
            folder / "log", folder / "struck", disk / "filler", disk / "run/status.json"
        )

    def run(self, expected):
        with _mounted(self._disk):
            while len(self.injected) < FAULTS_PER_TRIAL:
                fault = Fault.drawn(self._generator, self._ranks)
                self._start_and_check(fault, expected)
                if self.files.struck.exists():
                    self.injected.append(fault)
            if run_folder(self.config).exists():
                self._start_and_check(None, expected)
        return self

    def start(self, fault):
        self.files.log.write_text("")
        self.files.struck.unlink(missing_ok=True)
        arguments = self._arguments + ["trainer.timeout=10"] * bool(fault and fault.is_silence)
        start = start_as_command if fault and fault.phase == "start-up" else start_as_srun
        try:
            return start(arguments, self._ranks, fault, self.files)
        finally:
            self.files.filler.unlink(missing_ok=True)

    def _status(self):
        return read_status(self.config)["status"] if self.files.status.exists() else None

    def _start_and_check(self, fault, expected):
        before = self._status()
        try:
            statuses = self.start(fault)
            problem = self._broken_promise(fault, statuses, before)
        except (TimeoutError, subprocess.TimeoutExpired):
            problem = "it did not end"
        if self._status() == "finished":
            self.runs_compared += 1
            if results(self.config) != expected[self._layout]:
                problem = "its results are not the unbroken run's"
            shutil.rmtree(run_folder(self.config))
        if problem:
            self.problems.append(
                f"{self._layout}, {fault}: {problem}\n{self.files.log.read_text()}"
            )

    def _broken_promise(self, fault, statuses, before):
        log, status = self.files.log.read_text(), self._status()
        was_struck = self.files.struck.exists()
        exit_status, recorded = fault.outcome if was_struck else (0, "finished")
        if "Traceback" in log or "Exception raised from" in log:
            return "it showed a traceback"
        if not statuses:  # no process is left whose status anyone reads
            return None
        if set(statuses) == {0}:
            # A request to stop that comes after the last step has nothing left to stop.
            is_right = status == "finished" and exit_status in (0, 75)
            return None if is_right else f"it exited with 0, and is {status}"
        if set(statuses) != {exit_status}:
            return f"it exited with {statuses}"
        if (messages := log.count("error: ") + log.count("Stopped by")) != 1:
            return f"it gave {messages} messages"
        # Until a run has taken its folder, the status is the earlier start's.
        if status != recorded and not (fault.phase == "start-up" and status == before):
            return f"its status is {status}"
        return None


@contextmanager
def _mounted(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "soak", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
