"""What an adapter costs: its step beside a prefix's, and many served beside the bare backbone."""

import argparse
import asyncio
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.cases import GPT2, SMOL, T5, Case, gpu_name
from benchmarks.load import ask_in_turn, serving
from benchmarks.markdown import Json
from benchmarks.prediction import tuned
from benchmarks.recording import record
from benchmarks.serving import copy_task, distinct_inputs
from megatron_ptune.training.auto.method_choice import method_overrides

_STEPS = 10
_METHODS = {f"{name}_seconds": method_overrides(name) for name in ("prefix", "lora")}
_ADAPTERS, _CLIENTS, _ROWS, _ROUNDS, _ANSWER_TOKENS = 100, 32, 64, 3, 32


def served_rates(case: Case, scratch: Path) -> Json:
    """One server answers the same texts, at the same length, bare and with adapters in turn."""
    archive = tuned(case, scratch, 1, *method_overrides("lora"))
    names = copy_task(archive, scratch / "tasks", _ADAPTERS, per_file=10)
    rows = distinct_inputs(case, _ADAPTERS + _ROUNDS * _ROWS)
    template = case.config()["model"]["task_templates"][0]["prompt_template"]
    asked = template.partition("|>")[2].rpartition(" ")[0]

    def body(side: str, number: int) -> Json:
        lengths = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "temperature": 0}
        if side == "bare":
            return {"model": case.backbone, "prompt": asked.format(**rows[number]), **lengths}
        task = names[0 if side == "one" else number % _ADAPTERS]
        return {"model": task, "fields": rows[number], **lengths}

    rates = defaultdict(list)
    with serving("--prompt-dir", scratch / "tasks", "trainer.precision=32") as server:
        # Every adapter is asked once first, and so is on the device.
        warm_up = [body("many", number) | {"max_tokens": 2} for number in range(_ADAPTERS)]
        asyncio.run(ask_in_turn(server, warm_up, _CLIENTS))
        for start in range(_ADAPTERS, len(rows), _ROWS):
            for side in ("bare", "one", "many"):
                bodies = [body(side, number) for number in range(start, start + _ROWS)]
                started = time.perf_counter()
                asyncio.run(ask_in_turn(server, bodies, _CLIENTS))
                rates[side].append(_ROWS / (time.perf_counter() - started))
    medians = {f"{side}_rows_per_second": round(median(x), 2) for side, x in rates.items()}
    return {"adapters": _ADAPTERS, **medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds e2e")
    parser.add_argument("--backbones", nargs="+", default=[GPT2, T5, SMOL])
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    results = []
    for backbone in options.backbones:
        case = Case(backbone, options.data / "e2e", batch=8, deep=True)
        with tempfile.TemporaryDirectory() as scratch:
            figures = case.step_seconds(_METHODS, _STEPS) | served_rates(case, Path(scratch))
        results.append(case.labels() | figures)
        print(json.dumps(results[-1]), flush=True)
    if options.record:
        record("adapters", "make bench-adapters DATA=FOLDER", results, gpu_name())


if __name__ == "__main__":
    main()
