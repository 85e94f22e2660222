"""Test accuracy with default settings, beside PEFT's prompt tuning and LoRA at three rates each.

Every run's result is stored as it ends, and a stored one is not run again without --rerun.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import megatron_ptune
from benchmarks.cases import T5, Case
from benchmarks.free_text import OURS, LossTrial, loss_trials
from benchmarks.peer_tuning import peer_test_accuracy, tune_peer
from benchmarks.recording import measured_commit
from benchmarks.score_tables import free_text, scores
from megatron_ptune.parallel.environment import usable_cores
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.utils.atomic import write_atomically

RESULTS = Path(__file__).with_name("results") / "quality.json"

_STEPS = 300
_SEED = 1234
_SETS = ("clinc-domain", "banking77")
_PEFT_RATES = {T5: (0.3, 1.5, 5.0), "distilbert/distilgpt2": (0.1, 0.3, 1.0)}
_LORA_RATES = (0.001, 0.003, 0.01)
_OURS = {"prompt-tuning": "prompt", "deep-prompt-tuning": "prefix", "adapter": "lora"}
_PEFT, _LORA = "peft-prompt-tuning", "peft-lora"


@dataclass(frozen=True)
class Trial:
    case: Case
    method: str
    variant: float
    """Our seed, or PEFT's rate."""

    def __str__(self) -> str:
        return f"{Path(self.case.backbone).name} {self.case.data.name} {self.method} {self.variant}"

    def run(self) -> float:
        """Returns the test accuracy after the last step."""
        data = self.case.data
        overrides = [f"trainer.max_steps={_STEPS}", f"model.data.test_ds={data / 'test.jsonl'}"]
        if self.method in _OURS:
            return self._run_ours(overrides)
        plan, train_step, _ = self.case.train_step(*overrides)
        (start,) = train_step.table.finished().values()  # PEFT gets our start, which only helps it
        prompt = torch.tensor(start["embeddings"]) if self.method == _PEFT else None
        return peer_test_accuracy(plan, tune_peer(plan, self.variant, prompt))

    def _run_ours(self, overrides: list[str]) -> float:
        overrides += [
            *method_overrides(_OURS[self.method]),
            f"model.seed={self.variant}",
            "exp_manager.report_rows=0",
            "exp_manager.checkpoint_callback_params.save_best_model=false",  # the last, as PEFT's
        ]
        with tempfile.TemporaryDirectory() as folder:
            overrides.append(f"exp_manager.explicit_log_dir={folder}")
            megatron_ptune.train(self.case.config(), overrides)
            return json.loads(Path(folder, "test.json").read_text())["accuracy"]


def trials(case: Case) -> Iterator[Trial]:
    yield from (Trial(case, method, _SEED) for method in _OURS)
    yield from (Trial(case, _PEFT, rate) for rate in _PEFT_RATES[case.backbone])
    yield from (Trial(case, _LORA, rate) for rate in _LORA_RATES)


def run_trial(trial: Trial | LossTrial, jobs: int) -> tuple[Trial | LossTrial, dict[str, Any]]:
    torch.set_num_threads(max(1, usable_cores() // jobs))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    source = {"on": device, "commit": measured_commit()}
    return trial, {"score": round(trial.run(), 4)} | source


def run_all(due: list[Trial | LossTrial], jobs: int) -> None:
    """A trial is handed out only when a worker is free, so a failure or Ctrl-C starts no other."""
    waiting = iter(due)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        running = {pool.submit(run_trial, trial, jobs) for trial in islice(waiting, jobs)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                store(*future.result())
            running |= {pool.submit(run_trial, trial, jobs) for trial in islice(waiting, len(done))}


def stored() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def store(trial: Trial | LossTrial, result: dict[str, Any]) -> None:
    print(f"{trial}: {result['score']}", flush=True)
    results = sorted((stored() | {str(trial): result}).items())
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(run)}" for name, run in results)
    write_atomically(RESULTS, f"{{\n{lines}\n}}\n".encode())


def is_due(trial: Trial | LossTrial, options: argparse.Namespace) -> bool:
    is_stale = options.rerun == ("ours" if trial.method in (*_OURS, *OURS) else "peft")
    is_chosen = set(options.only) <= set(str(trial).split())
    return is_chosen and (is_stale or str(trial) not in stored())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help=f"holds {', '.join(_SETS)}, e2e and squad"
    )
    parser.add_argument("--only", nargs="+", default=[], help="words that a run's name must have")
    parser.add_argument("--rerun", choices=["ours", "peft"], help="ignore that side's results")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    cases = [Case(backbone, options.data / name) for name in _SETS for backbone in _PEFT_RATES]
    every: list[Trial | LossTrial] = [trial for case in cases for trial in trials(case)]
    every += loss_trials(options.data)
    run_all([trial for trial in every if is_due(trial, options)], options.jobs)
    print(scores(), free_text(), sep="\n\n")


if __name__ == "__main__":
    main()
