"""What `make gpu-check` found, for the docs. They have nothing of it until its files are stored."""

from benchmarks import markdown
from benchmarks.gpu.grid import ATTENTION
from benchmarks.gpu.outcome_log import OutcomeLog
from benchmarks.gpu.report import timings_tables
from benchmarks.markdown import is_recorded, read, source_line

_TIMINGS = "gpu_timings"


def gpu_check() -> str:
    """Returns the timings' tables and the tests' outcome, as far as they are recorded."""
    parts = ["There are no figures for a GPU: see [what has run](scaling.md#what-has-run)."]
    if is_recorded(_TIMINGS):
        results = read(_TIMINGS)
        # Users' steps are for the manual, and single kernels for the check's own report.
        steps = [case for case in results["cases"] if case["kind"] != ATTENTION]
        if any("busy_not_measured" in case for case in steps):
            steps = [case | {"busy_share": None} for case in steps]  # no column has gaps
        parts = [
            _without_targets(timings_tables(results | {"cases": steps})),
            source_line(_TIMINGS),
        ]
    log = OutcomeLog(markdown.RESULTS / "gpu_tests.jsonl")
    if (source := log.source()) is not None:
        parts.append(f"`make gpu-tests` on {source['hardware']}: {log.summary()}.")
    return "\n\n".join(parts)


def _without_targets(tables: str) -> str:
    """Returns the tables without the column of our own targets, which is for developers."""
    blocks = []
    for block in tables.split("\n\n"):
        rows = [line.split("|") for line in block.splitlines()]
        kept = [number for number, title in enumerate(rows[0]) if title != " Target "]
        blocks.append("\n".join("|".join(row[number] for number in kept) for row in rows))
    return "\n\n".join(blocks)
