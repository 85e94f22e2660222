"""The tasks on which learning from preferences and rewards is measured."""

import json
import random
import re
from pathlib import Path
from typing import Any

from benchmarks.markdown import Json

Row = dict[str, Any]

_ATTRIBUTES = ("name", "eatType", "food", "area")


def read_rows(folder: Path, split: str) -> list[Row]:
    lines = (folder / f"{split}.jsonl").read_text("utf-8").splitlines()
    return [{key: x for key, x in json.loads(line).items() if key != "taskname"} for line in lines]


def judged_labels(rows: list[Row], signal: str) -> list[Row]:
    """Returns rows with a random wrong label beside the right one, or in half of them instead."""
    labels, draw, judged = sorted({row["label"] for row in rows}), random.Random(0), []
    for row in rows:
        wrong = draw.choice([label for label in labels if label != row["label"]])
        if signal == "pairs":
            judged.append({"text": row["text"], "chosen": row["label"], "rejected": wrong})
        else:
            is_good = draw.random() < 0.5
            answer = row["label"] if is_good else wrong
            judged.append({"text": row["text"], "output": answer, "kto_tag": is_good})
    return judged


def judged_descriptions(rows: list[Row]) -> list[Row]:
    """Returns e2e's rows as pairs, whose rejected text describes the row before."""
    return [
        {"prompt": row["mr"], "chosen": row["text"], "rejected": other["text"]}
        for row, other in zip(rows, [rows[-1], *rows], strict=False)
    ]


def extractions(rows: list[Row]) -> list[Row]:
    """Returns e2e's rows the other way round: from a description to some facts, as JSON."""
    extracted = []
    for row in rows:
        facts: Json = dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", row["mr"]))
        answer = json.dumps({key: facts.get(key) for key in _ATTRIBUTES}, ensure_ascii=False)
        extracted.append({"text": row["text"], "facts": answer})
    return extracted


def right_facts(prediction: str, row: Row) -> float:
    """The checker: the share of the facts that are right, or 0 for what is no JSON object."""
    try:
        found = dict(json.loads(prediction))
    except (ValueError, TypeError):
        return 0.0
    expected = json.loads(row["facts"])
    return sum(found.get(key, "") == x for key, x in expected.items()) / len(expected)
