"""Small runs that learn from preferences and from rewards."""

import json
from pathlib import Path

from tests.support.runs import KIND_TASK, make_config, write_rows
from tests.support.tokenizers import WORDS

TASKS = {
    "pairs": KIND_TASK | {"objective": "preference", "rejected_field": "wrong"},
    "marks": KIND_TASK | {"objective": "preference", "label_field": "good"},
    "reward": KIND_TASK | {"objective": "reward", "tokens_to_generate": 5, "answers_per_row": 4},
}
CHECKER = """
def letters(prediction, row):
    return len(set(prediction) & set(row["word"]))
"""


def judged(rows, kind):
    """Rows of `records` with a wrong label beside each, or in every second one's place."""
    kinds = list(WORDS)
    for number, row in enumerate(rows):
        wrong = kinds[(kinds.index(row["label"]) + 1 + number // 2 % 2) % len(kinds)]
        if kind == "pairs":
            yield row | {"wrong": wrong + " or so" * (number % 3)}
        elif kind == "marks":
            yield row | ({"label": wrong, "good": False} if number % 2 else {"good": True})
        else:
            yield row


def write_checker(folder, source=CHECKER, name="letters"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "checker.py").write_text(source)
    return f"{folder}/checker.py:{name}"


def feedback_config(folder, backbone, kind, changes=None, **keys):
    """`make_config`'s run, with one of the `TASKS`."""
    task = TASKS[kind] | keys
    if kind == "reward" and "reward_function" not in keys:
        task["reward_function"] = write_checker(folder)
    config = make_config(folder, backbone, changes, [task])
    for path in (folder / "train.jsonl", folder / "valid.jsonl"):
        write_rows(path, list(judged(map(json.loads, Path(path).read_text().splitlines()), kind)))
    return config
