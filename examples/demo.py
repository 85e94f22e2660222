"""Tune Flan-T5 to route support messages, and compare it before and after on unseen ones."""

import json
import time
from pathlib import Path

import megatron_ptune

CONFIG = "configs/demo.yaml"
UNSEEN = "examples/support-desk/validation.jsonl"
SHOWN = 6


def main() -> None:
    started = time.monotonic()
    # The baseline is an archive too: the same template, with no virtual tokens.
    untuned = ["model.virtual_prompt_style=no-prompts", "model.prompt_tuning=null"]
    baseline = megatron_ptune.train(CONFIG, [*untuned, "name=demo-baseline"], restart=True)
    archive = megatron_ptune.train(CONFIG, restart=True)

    rows = [json.loads(line) for line in Path(UNSEEN).read_text(encoding="utf-8").splitlines()]
    before, after = (
        [result.text for result in megatron_ptune.load(path).generate(rows)]
        for path in (baseline, archive)
    )
    print(f"\n{'message':58}{'team':10}{'before':10}after")
    for row, old, new in zip(rows[:SHOWN], before, after, strict=False):
        print(f"{row['message'][:56]:58}{row['team']:10}{old[:9]:10}{new}")
    accuracy = [
        sum(answer == row["team"] for answer, row in zip(answers, rows, strict=True)) / len(rows)
        for answers in (before, after)
    ]
    print(
        f"\nAccuracy on {len(rows)} messages that it did not train on: {accuracy[0]:.0%} before, "
        f"{accuracy[1]:.0%} after. That took {time.monotonic() - started:.0f} s. Now try:\n"
        f'  .venv/bin/ptune generate {archive} "My toaster has stopped working."'
    )


if __name__ == "__main__":
    main()
