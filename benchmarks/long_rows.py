"""A step on passages that questions share, and one on long answers beside a careful LoRA loop."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.cases import GPT2, SMOL, Case, print_row
from benchmarks.limit import needed_flops, peak_flops
from benchmarks.markdown import Json
from benchmarks.peer_tuning import PeerRun
from benchmarks.recording import record
from benchmarks.score_runs import passage_for_question, rewritten
from megatron_ptune.training.auto.method_choice import method_overrides

_QUESTIONS = 5
_DEFAULTS = "trainer.precision=null"


def with_five_questions(squad: Path, folder: Path) -> Path:
    """Each passage also gets the questions of the next four rows, which takes the same time."""
    lines = (squad / "training.jsonl").read_text("utf-8").splitlines()
    rows = list(map(json.loads, lines))
    folder.mkdir()
    with (folder / "training.jsonl").open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows[:-_QUESTIONS]):
            for other in rows[number : number + _QUESTIONS]:
                print(json.dumps(other | {"context": row["context"]}), file=file)
    return folder


def shared_passages(case: Case, steps: int) -> Json:
    variants = {"shared": [_DEFAULTS], "unshared": [_DEFAULTS, "model.share_prefix=false"]}
    return case.labels() | {
        f"{x}_seconds": y for x, y in case.step_seconds(variants, steps).items()
    }


def long_answers(case: Case, steps: int) -> Json:
    """Returns the mean step of our prefix and of LoRA, which take turns on the same batches."""
    plan, ours, kernels = case.train_step(_DEFAULTS)
    same = case.plan(f"trainer.precision={kernels.precision}", *method_overrides("lora"))
    peers = {"same_matmul": PeerRun(same, 0.0), "peft": PeerRun(same, 0.0, own_matmul=True)}
    seconds, flops = defaultdict(list), []
    for step in range(1 + steps):
        rows, started = plan.data.batch(step * case.batch), time.perf_counter()
        ours.run(rows, step + 1, 0.0)
        seconds["ours"].append(time.perf_counter() - started)
        flops.append(needed_flops(plan.backbone.architecture, rows, deep=True))
        for name, peer in peers.items():
            started = time.perf_counter()
            peer.step(step)
            seconds[name].append(time.perf_counter() - started)
    peak = peak_flops(torch.device("cpu"), ours.runner.model.stage.runtime.dtype)
    share = sum(flops[1:]) / sum(seconds["ours"][1:]) / peak
    figures = {f"{name}_seconds": round(fmean(x[1:]), 2) for name, x in seconds.items()}
    return case.labels() | figures | {"precision": kernels.precision, "share": round(share, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds squad")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        squad = options.data / "squad"
        questions = with_five_questions(squad, Path(scratch, "squad-five"))
        passages = rewritten(squad, Path(scratch, "passages"), passage_for_question)
        parts = {
            "shared_passages": (shared_passages, questions, 16),
            "long_answers": (long_answers, passages, 8),
        }
        for name, (measure, data, batch) in parts.items():
            cases = [measure(Case(x, data, batch, deep=True), options.steps) for x in (GPT2, SMOL)]
            for case in cases:
                print_row(*(f"{key}: {value}" for key, value in case.items()))
            if options.record:
                record(name, "make bench-long-rows DATA=FOLDER", cases)


if __name__ == "__main__":
    main()
