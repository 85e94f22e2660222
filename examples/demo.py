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
    # The baseline is an archive too: the same template with no virtual tokens, held to the teams.
    untuned = [
        "name=demo-baseline",
        "model.virtual_prompt_style=no-prompts",
        "model.prompt_tuning=null",
        "model.task_templates.0.choices=auto",
        "exp_manager.report_rows=0",
    ]
    baseline = megatron_ptune.train(CONFIG, untuned, restart=True)
    archive = megatron_ptune.train(CONFIG, restart=True)

    rows = [json.loads(line) for line in Path(UNSEEN).read_text(encoding="utf-8").splitlines()]
    before, after = (
        [result.text for result in megatron_ptune.load(path).generate(rows)]
        for path in (baseline, archive)
    )
    print(f"\n{'message':58}{'team':10}{'before':10}after")
    for row, old, new in zip(rows[:SHOWN], before, after, strict=False):
        print(f"{row['message'][:56]:58}{row['team']:10}{old[:9]:10}{new}")
    (standing,) = json.loads(archive.with_name("standings.json").read_text())["standings"]
    tuned = standing["tuned"]
    print(f"\nAccuracy on {standing['rows']} messages that it did not train on:")
    for other in standing["baselines"]:
        print(f"{other['score']:8.1%}  {other['name']}")
    print(f"{tuned['value']:8.1%}  tuned (95% interval {tuned['low']:.1%} to {tuned['high']:.1%})")
    print(
        f"{standing['verdict']}\nThat took {time.monotonic() - started:.0f} s. Now try:\n"
        f'  .venv/bin/ptune generate {archive} "My toaster has stopped working."'
    )


if __name__ == "__main__":
    main()
