"""A deep prompt through quantised weights: its test accuracy, and the time of a step."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import megatron_ptune
from benchmarks.cases import GPT2, Case
from benchmarks.recording import record

VARIANTS = {
    "float32": [],
    "int8": ["model.quantization=int8"],
    "nf4": ["model.quantization=nf4"],
    "integer products": ["model.quantization=int8", "model.integer_products=true"],
}
# Beside integer products the head is packed, which float32 can ask for too.
_PACKED = {"float32, packed": ["model.matmul=onednn-packed"]}
_STEPS, _TIMED_STEPS = 300, 30


def accuracy(case: Case, overrides: list[str]) -> float:
    """It is scored through the weights that it was tuned through."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            f"trainer.max_steps={_STEPS}",
            f"model.data.test_ds={case.data / 'test.jsonl'}",
            f"exp_manager.explicit_log_dir={folder}",
            "exp_manager.report_rows=0",
        ]
        megatron_ptune.train(case.config(), settings + overrides)
        return json.loads(Path(folder, "test.json").read_text())["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds clinc-domain")
    parser.add_argument("--measure", choices=["accuracy", "speed"], required=True)
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    case = Case(GPT2, options.data / "clinc-domain", deep=True)
    command = f'make bench-quantization DATA=FOLDER ARGS="--measure {options.measure}"'
    cases: list[dict[str, Any]] = []
    if options.measure == "accuracy":
        for name, overrides in VARIANTS.items():
            cases.append({"name": name, "test_accuracy": accuracy(case, overrides)})
            print(json.dumps(cases[-1]), flush=True)
    else:
        seconds = case.step_seconds(VARIANTS | _PACKED, _TIMED_STEPS)
        cases = [{"name": name, "seconds": x} for name, x in seconds.items()]
        print(json.dumps(cases))
    if options.record:
        record(f"quantized_{options.measure}", command, cases)


if __name__ == "__main__":
    main()
