"""Injects seeded faults into real jobs, and compares each finished run with an unbroken one."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak.faults import KINDS, PHASES
from tests.soak.trial import FAULTS_PER_TRIAL, Trial, unbroken_results
from tests.support.models import write_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0, help="a trial's seed repeats it")
    parser.add_argument("--jobs", type=int, default=2 * len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed - options.faults // -FAULTS_PER_TRIAL)

    faults, finished, problems = Counter(), 0, 0
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        scratch = Path(name)
        backbone = write_model(scratch / "backbone", "slim-gpt2")
        expected = unbroken_results(scratch, backbone)
        for trial in pool.map(lambda seed: Trial(seed, scratch, backbone).run(expected), seeds):
            faults.update((fault.kind, fault.phase) for fault in trial.injected)
            finished += trial.runs_compared
            problems += len(trial.problems)
            print(f"seed {trial.seed}: {faults.total()} faults so far", *trial.problems, sep="\n")
            sys.stdout.flush()

    print(f"{'':12}", *(f"{phase:>12}" for phase in PHASES))
    for kind in KINDS:
        print(f"{kind:12}", *(f"{faults[kind, phase]:12}" for phase in PHASES))
    print(f"{faults.total()} faults, {finished} finished runs compared, {problems} problems")
    sys.exit(int(problems > 0))


if __name__ == "__main__":
    main()
