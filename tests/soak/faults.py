"""The faults, and what the product promises after each."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass

KINDS = ("KILL", "TERM", "INT", "STOP", "full disk")
PHASES = ("start-up", "step", "validation", "save")
LAUNCHER = -1


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    target: int
    """A rank, or in start-up also the LAUNCHER."""
    when: float
    """From 0 to 1: how far into start-up, or which of the phase's first few turns."""
    is_brief: bool
    """A stopped process is continued. Otherwise the other rank has to give up on it."""

    @staticmethod
    def drawn(generator, ranks):
        kind, phase = generator.choice(KINDS), generator.choice(PHASES)
        has_launcher = ranks > 1 and phase == "start-up"
        target = generator.randrange(LAUNCHER if has_launcher else 0, ranks)
        is_brief = ranks == 1 or target == LAUNCHER or generator.random() < 0.5
        return Fault(kind, phase, target, generator.random(), is_brief)

    @property
    def is_silence(self):
        return self.kind == "STOP" and not self.is_brief

    def inject(self, pid, filler):
        if self.kind != "full disk":
            os.kill(pid, signal.Signals[f"SIG{self.kind}"])
            return
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    @property
    def outcome(self):
        """The survivors' exit status and the run's status, unless the run can still finish."""
        if self.kind == "STOP" and self.is_brief:
            return 0, "finished"
        if self.kind in ("TERM", "INT") or (self.kind, self.target) == ("KILL", LAUNCHER):
            return 75, "interrupted"
        return (2 if self.kind == "full disk" else 1), "failed"
