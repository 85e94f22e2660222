"""The cases of `make bench`, by name."""

import json
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from benchmarks.cases import GPT2, SMOL, T5, Case

IN_MEAN = (
    "gpt2-clinc",
    "gpt2-clinc-100",
    "gpt2-e2e",
    "gpt2-squad",
    "t5-clinc",
    "t5-e2e",
    "t5-squad",
)
"""The geometric mean can be followed from release to release only while these stay the same."""

DEFAULT = (*IN_MEAN, "smol-clinc", "gpt2-deep", "smol-deep", "t5-long")
NAMES = (*DEFAULT, "smol-long")

_LONG_ROW_TOKENS = 2000
_LONG_ROWS = 32


def standard_cases(data: Path, scratch: Path, names: Sequence[str]) -> dict[str, Case]:
    """In the order of `NAMES`, whatever that of `names`."""
    clinc, e2e, squad = (data / name for name in ("clinc-domain", "e2e", "squad"))
    long = scratch / f"squad-{_LONG_ROW_TOKENS}"
    cases = {
        "gpt2-clinc": Case(GPT2, clinc),
        "gpt2-clinc-100": Case(GPT2, clinc, virtual_tokens=100),
        "gpt2-e2e": Case(GPT2, e2e),
        "gpt2-squad": Case(GPT2, squad, batch=8),
        "t5-clinc": Case(T5, clinc),
        "t5-e2e": Case(T5, e2e),
        "t5-squad": Case(T5, squad, batch=8),
        "smol-clinc": Case(SMOL, clinc),
        "gpt2-deep": Case(GPT2, clinc, deep=True),
        "smol-deep": Case(SMOL, clinc, deep=True),
        "t5-long": Case(T5, long, batch=1, max_length=_LONG_ROW_TOKENS),
        "smol-long": Case(SMOL, long, batch=1, max_length=_LONG_ROW_TOKENS),
    }
    chosen = {name: case for name, case in cases.items() if name in names}
    if any(case.data == long for case in chosen.values()):
        write_long_rows(squad, long, _LONG_ROW_TOKENS)
    return chosen


def write_long_rows(squad: Path, folder: Path, tokens: int) -> None:
    """Each context is followed by others, until it has more words than a row may have tokens."""
    with (squad / "training.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    others = cycle([row["context"] for row in rows])
    folder.mkdir(exist_ok=True)
    with (folder / "training.jsonl").open("w", encoding="utf-8") as file:
        for row in rows[:_LONG_ROWS]:
            while len(row["context"].split()) < tokens:
                row["context"] += f" {next(others)}"
            print(json.dumps(row), file=file)
