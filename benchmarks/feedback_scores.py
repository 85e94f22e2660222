"""What is learned from pairs, marks and rewards, beside supervised tuning on the same rows."""

import argparse
import json
import tempfile
from pathlib import Path

import megatron_ptune
from benchmarks import feedback_cases as cases
from benchmarks.markdown import Json
from benchmarks.recording import measured_commit, record, recorded_cases
from benchmarks.score_cells import CHAT_MODEL

_STEPS, _SUPERVISED_STEPS, _CHECKED_STEPS = 100, 10, 30
_SIGNALS = ("labels", "pairs", "marks", "reward", "checker")
_LEAN = ["trainer.precision=32", "model.data.validation_share=0"]


def classes(data: Path, scratch: Path, signal: str, overrides: list[str], **run: str) -> Json:
    """Returns the accuracy on every second test row, with the last step's prompt."""
    training, test = (cases.read_rows(data / "clinc-domain", x) for x in ("training", "test"))
    if signal in ("pairs", "marks"):
        training = cases.judged_labels(training, signal)
    archive = megatron_ptune.train(
        None,
        [*_LEAN, f"trainer.max_steps={_STEPS}", *overrides],
        data=training,
        output=scratch,
        reward="accuracy" if signal == "reward" else None,
        **run,  # type: ignore[arg-type]
    )
    rows = test[::2]
    answers = megatron_ptune.load(archive).generate([row["text"] for row in rows])
    right = sum(x.text == row["label"] for x, row in zip(answers, rows, strict=True))
    return {"accuracy": right / len(rows), "rows": len(rows)}


def checked(data: Path, scratch: Path, overrides: list[str], **run: str) -> Json:
    """Returns the checker's score on the test rows, before and after it has been the reward."""
    training, test = (
        cases.extractions(cases.read_rows(data / "e2e", x)) for x in ("training", "test")
    )
    task = ["model.task_templates.0.answer_format=text"]
    first = [*_LEAN, *task, "model.global_batch_size=8", f"trainer.max_steps={_SUPERVISED_STEPS}"]
    parent = megatron_ptune.train(
        None,
        first,
        data=training[:80],
        target="facts",
        output=scratch / "first",
        **run,  # type: ignore[arg-type]
    )
    megatron_ptune.train(
        None,
        [*_LEAN, f"trainer.max_steps={_CHECKED_STEPS}", "model.global_batch_size=4", *overrides],
        parent=parent,
        data={"train": training[80:], "test": test},
        reward=f"{cases.__file__}:right_facts",
        output=scratch / "second",
    )
    (standing,) = json.loads((scratch / "second/standings.json").read_text("utf-8"))["standings"]
    (start,) = standing["baselines"]
    return {"rows": standing["rows"], "start": start["score"], "gain": start["gain"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds clinc-domain and e2e")
    parser.add_argument("--backbone", default=CHAT_MODEL)
    parser.add_argument("--methods", nargs="+", default=["lora", "prefix"])
    parser.add_argument("--signals", nargs="+", choices=_SIGNALS, default=_SIGNALS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    for method in options.methods:
        for signal in options.signals:
            run = {"backbone": options.backbone, "method": method}
            result = run | {"signal": signal, "commit": measured_commit()}
            with tempfile.TemporaryDirectory() as scratch:
                if signal == "checker":
                    result |= checked(options.data, Path(scratch), options.set, **run)
                else:
                    result |= classes(options.data, Path(scratch), signal, options.set, **run)
            print(json.dumps(result), flush=True)
            if options.record:
                earlier = [*recorded_cases("feedback_scores"), result]
                latest = {(x["backbone"], x["method"], x["signal"]): x for x in earlier}
                command = "make bench-feedback-scores DATA=FOLDER"
                record("feedback_scores", command, list(latest.values()))


if __name__ == "__main__":
    main()
