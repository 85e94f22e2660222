"""A sweep of eight rates beside one run with the defaults: its time, and its winner's score."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import megatron_ptune
from benchmarks.cases import gpu_name
from benchmarks.markdown import Json
from benchmarks.recording import record

_RATES = [0.0002, 0.0004, 0.0008, 0.0015, 0.003, 0.006, 0.012, 0.024]
_STEPS = 200


def timed(tune: Callable[..., Path], backbone: str, data: Path) -> Json:
    """Returns the seconds of the whole call, with its loading, validations and report."""
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        archive = tune(
            None, [f"trainer.max_steps={_STEPS}"], backbone=backbone, data=data, output=scratch
        )
        seconds = time.perf_counter() - started
        test = json.loads(archive.with_name("test.json").read_text("utf-8"))
    return {"seconds": round(seconds, 1), "accuracy": test["accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds clinc-domain")
    parser.add_argument(
        "--backbones", nargs="+", default=["sentence-transformers/all-MiniLM-L6-v2"]
    )
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options, results = parser.parse_args(), []
    data, sweep = (
        options.data / "clinc-domain",
        partial(megatron_ptune.sweep, vary={"model.optim.lr": _RATES}),
    )
    for backbone in options.backbones:
        swept, alone = (timed(x, backbone, data) for x in (sweep, megatron_ptune.train))
        results.append({"backbone": Path(backbone).name, "run": alone, "sweep": swept})
        print(json.dumps(results[-1]), flush=True)
    if options.record:
        record("sweep", "make bench-sweep DATA=FOLDER", results, gpu_name())


if __name__ == "__main__":
    main()
