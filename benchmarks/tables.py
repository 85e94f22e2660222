"""Rewrite the figures in README.md and docs/ from benchmarks/results/.

A page asks for a table with the lines `<!-- table: NAME -->` and `<!-- /table -->`.
"""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.family_table import families
from benchmarks.feedback_tables import feedback_scores, feedback_speed
from benchmarks.gpu_tables import gpu_check
from benchmarks.inference_tables import (
    adapters,
    decoding,
    features,
    overload,
    prediction,
    serving,
    tool_calls,
)
from benchmarks.long_row_tables import long_answers, shared_passages
from benchmarks.markdown import (
    CASE_COLUMNS,
    ROOT,
    case_cells,
    grid,
    ratio,
    read,
    source_line,
    span,
    table,
)
from benchmarks.score_tables import adapter_scores, prefix_scores, prompt_scores, score_headlines
from benchmarks.speed_tables import speed, speed_headline
from benchmarks.teacher_tables import agreement, document

_OPENING = "<!-- table:"
_BLOCK = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table:).)*?<!-- /table -->", re.DOTALL)


def sweep() -> str:
    rows = []
    for case in read("sweep")["cases"]:
        alone, swept = case["run"], case["sweep"]
        cost = (
            f"{swept['seconds']:.0f} ({ratio(swept['seconds'], alone['seconds'], digits=0):.1f}×)"
        )
        scores = (f"{x['accuracy']:.1%}" for x in (alone, swept))
        rows.append([case["backbone"], f"{alone['seconds']:.0f}", cost, *scores])
    return table(
        "sweep", ["Backbone", "One run, s", "Sweep, s", "Run's accuracy", "Winner's"], rows
    )


def generic() -> str:
    rows = []
    for case in read("generic")["cases"]:
        ours, own, peft = (case[f"{side}_seconds"] for side in ("generic", "own", "peft"))
        rows.append([case["name"], f"{own / ours:.0%}", f"{peft / ours:.2f}×"])
    return table("generic", ["Case", "Of our own family's speed", "Against PEFT"], rows)


def data() -> str:
    rows = []
    for case in read("data")["cases"]:
        starts = zip(case["start_seconds"], case["start_mb"], strict=True)
        row = [f"{case['rows']:,}", *(f"{seconds:.1f} s, {mb} MB" for seconds, mb in starts)]
        row.append(f"{case['datasets_seconds']:.1f} s")
        rows.append([*row, f"{case['cache_mb']} MB"])
    columns = ["Rows", "First start", "Second start", "`datasets.map`", "Cache"]
    return table("data", columns, rows)


def bf16_error() -> str:
    cases = read("bf16_error")["cases"]
    ours, peft = (span((x[key] for x in cases), ".1%") for key in ("ours_error", "peft_error"))
    return (
        f"Against float32, the gradient's direction is off by {ours} in {len(cases)} cases, and "
        f"PEFT's by {peft}.\n\n{source_line('bf16_error')}"
    )


def memory() -> str:
    rows = []
    for case in read("memory")["cases"]:
        prompt = f"{case['virtual_tokens']:,}{', deep' if case['deep'] else ''}"
        ours, estimate = case["ours_mb"], case["estimate_mb"]
        peft = f" (PEFT: {case['peft_mb']:,})" if "peft_mb" in case else ""
        sizes = [f"{ours:,}{peft}", f"{estimate:,} ({estimate / ours - 1:+.0%})"]
        rows.append([*case_cells(case), prompt, *sizes])
    columns = ["Virtual tokens", "Ours, MB", "Estimate, MB"]
    return table("memory", [*CASE_COLUMNS, *columns], rows)


def memory_estimates() -> str:
    rows = []
    for case in read("memory_estimates")["cases"]:
        setting = f"`{case['setting']}`" if case["setting"] else "none"
        sizes = [case["weights_gb"], case["activations_gb"]]
        rows.append([case["backbone"], case["layout"], setting, *sizes])
    columns = ["Backbone", "Layout", "Setting", "Weights, GB", "Activations, GB"]
    return table("memory_estimates", columns, rows)


def ranks() -> str:
    cases, rows = read("ranks")["cases"], []
    for case in cases:
        alone, *layouts = case["seconds"].values()
        cells = [f"{seconds:.2f} ({ratio(alone, seconds, digits=2):.1f}×)" for seconds in layouts]
        rows.append([*case_cells(case), f"{alone:.2f}", *cells])
    return table(
        "ranks", [*CASE_COLUMNS, *(f"{layout}, s" for layout in cases[0]["seconds"])], rows
    )


def _metrics(name: str, title: str, **metrics: str) -> str:
    """`metrics` maps a case's keys to their columns. All but MRR are shown in percent."""
    rows = []
    for case in read(name)["cases"]:
        cells = [format(case[key], ".3f" if key == "mrr" else ".1%") for key in metrics]
        rows.append([case["name"], *cells])
    return table(name, [title, *metrics.values()], rows)


def bert_classification() -> str:
    columns = {"validation_accuracy": "Validation accuracy", "test_accuracy": "Test accuracy"}
    return _metrics("bert_classification", "Method", **columns)


def bert_retrieval() -> str:
    return _metrics("bert_retrieval", "Model", recall_at_1="Recall@1", mrr="MRR")


def quantized_accuracy() -> str:
    return _metrics("quantized_accuracy", "Weights", test_accuracy="Test accuracy")


def quantized_speed() -> str:
    seconds = {case["name"]: case["seconds"] for case in read("quantized_speed")["cases"]}
    rows = [
        [name, f"{x:.2f}", f"{ratio(seconds['float32'], x, digits=2):.2f}×"]
        for name, x in seconds.items()
    ]
    return table("quantized_speed", ["Weights", "Step, s", "Speed"], rows)


def speech() -> str:
    return _metrics("speech", "Recordings", test_accuracy="Test accuracy")


def starter() -> str:
    majority, untuned, tuned = (case["validation_accuracy"] for case in read("starter")["cases"])
    return (
        f"On the example's 40 model-labelled validation rows, accuracy is **{tuned:.1%}**. The "
        f"majority answer\ngets {majority:.1%}, and the untuned model held to the five teams "
        f"{untuned:.1%}."
    )


def headline() -> str:
    compared = [case for case in read("memory")["cases"] if "peft_mb" in case]
    share = span((case["ours_mb"] / case["peft_mb"] for case in compared), ".0%")
    long_rows = ("Training memory above the weights, long rows", f"{share} of PEFT's")
    rows = [speed_headline(), long_rows, *score_headlines()]
    return grid(["Measure", "Our result"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "adapters": adapters,
    "bert-classification": bert_classification,
    "bert-retrieval": bert_retrieval,
    "bf16-error": bf16_error,
    "data": data,
    "decoding": decoding,
    "features": features,
    "feedback-scores": feedback_scores,
    "feedback-speed": feedback_speed,
    "generic": generic,
    "long-answers": long_answers,
    "shared-passages": shared_passages,
    "distilled-agreement": agreement,
    "distilled-document": document,
    "families": families,
    "sweep": sweep,
    "tool-calls": tool_calls,
    "adapter-scores": adapter_scores,
    "prefix-scores": prefix_scores,
    "gpu-check": gpu_check,
    "headline": headline,
    "memory": memory,
    "memory-estimates": memory_estimates,
    "overload": overload,
    "prediction": prediction,
    "quantized-accuracy": quantized_accuracy,
    "quantized-speed": quantized_speed,
    "ranks": ranks,
    "prompt-scores": prompt_scores,
    "serving": serving,
    "speech": speech,
    "speed": speed,
    "starter": starter,
}


def fill(page: Path) -> str:
    """The page's text with each of its tables up to date."""

    def block(match: re.Match[str]) -> str:
        name = match[1]
        if name not in TABLES:
            raise SystemExit(f"{page}: there is no table {name!r}. Known: {', '.join(TABLES)}.")
        return f"{_OPENING} {name} -->\n{TABLES[name]()}\n<!-- /table -->"

    text, count = _BLOCK.subn(block, page.read_text(encoding="utf-8"))
    if count != text.count(_OPENING):
        raise SystemExit(f"{page}: each table needs `{_OPENING} NAME -->` and `<!-- /table -->`.")
    return text


def pages() -> list[Path]:
    """Returns the pages of the manual: the README and all of docs/."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def outdated() -> dict[Path, str]:
    """The files that differ from the results, with the text that each should have."""
    wanted = {page: fill(page) for page in pages()}
    return {path: text for path, text in wanted.items() if path.read_text(encoding="utf-8") != text}


def main() -> None:
    for path, text in outdated().items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
