"""Rewrite the figures in README.md and docs/, and the chart, from benchmarks/results/.

A page asks for a table with the lines `<!-- table: NAME -->` and `<!-- /table -->`.

A results file has its `cases`, and says where they come from: `hardware`, `software`, `command`,
`commit` and a `note`. Where the commit that was measured is unknown, `recorded_in` names the one
that published the figures. quality.json has an entry for each run, and its source under `about`.

Figures are rounded before they are compared, so a speed-up is the ratio of the printed times.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.chart import draw_chart

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"

Json = dict[str, Any]

_OPENING = "<!-- table:"
_BLOCK = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table:).)*?<!-- /table -->", re.DOTALL)
_CASE = ["Backbone", "Data × batch"]
_GPU_SIDES = {"peft": "PEFT", "ours": "Ours", "ours-eager": "Ours, `cuda_graphs: false`"}
_SHALLOW, _DEEP = "prompt-tuning", "deep-prompt-tuning"
_PEFT, _LORA = "peft-prompt-tuning", "peft-lora"
_SEED = "1234"
_BACKBONES = ("flan-t5-small", "distilgpt2")
_ACCURACY_SETS, _BLEU_SETS = ("clinc-domain", "banking77"), ("e2e",)


def read(name: str) -> Json:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def table(name: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, and under it the source of the results file `name`."""
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [columns, *rows]]
    lines.insert(1, "|---" * len(columns) + "|")
    results = read(name)
    source = results.get("about", results)
    parts = [source["hardware"], source["software"]]
    parts.append(source["command"] and f"`{source['command']}`")
    parts.append(f"[Results](../benchmarks/results/{name}.json)")
    return "\n".join([*lines, "", " · ".join(filter(None, parts))])


def _case_cells(case: Json) -> list[str]:
    return [case["backbone"], f"{case['data']} × {case['batch']}"]


def _ratio(numerator: float, denominator: float, digits: int) -> float:
    return round(numerator, digits) / round(denominator, digits)


def _span(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    low, high = format(ordered[0], form), format(ordered[-1], form)
    return low if low == high else f"{low} to {high}"


def _span_by_backbone(cases: Sequence[Json], speedup: Callable[[Json], float]) -> str:
    speedups: dict[str, list[float]] = {}
    for case in cases:
        speedups.setdefault(case["backbone"], []).append(speedup(case))
    return ", ".join(f"{_span(values, '.1f')}× on {name}" for name, values in speedups.items())


def _speedup(case: Json) -> float:
    return _ratio(case["peft_seconds"], case["ours_seconds"], digits=2)


def speed() -> str:
    rows = []
    for case in read("speed")["cases"]:
        ours = case["ours_seconds"]
        row = [*_case_cells(case), case["virtual_tokens"], f"{ours:.2f}"]
        for peft in (case["peft_seconds"], case["peft_sorted_seconds"]):
            row += [f"{peft:.2f}", f"{_ratio(peft, ours, digits=2):.1f}×"]
        rows.append([*row, f"{case['share_of_peak']:.0%}"])
    columns = [*_CASE, "Virtual tokens", "Ours, s", "PEFT, s", "Speed-up"]
    return table("speed", [*columns, "PEFT sorted, s", "Speed-up", "Share of peak"], rows)


def data() -> str:
    rows = []
    for case in read("data")["cases"]:
        starts = zip(case["start_seconds"], case["start_mb"], strict=True)
        row = [f"{case['rows']:,}", *(f"{seconds:.1f} s, {mb} MB" for seconds, mb in starts)]
        rows.append([*row, f"{case['cache_mb']} MB", *(f"{ms:.1f} ms" for ms in case["batch_ms"])])
    columns = ["Rows", "First start", "Second start", "Cache"]
    return table("data", [*columns, "First batch after resuming", "Later batches"], rows)


def bf16_error() -> str:
    rows = [
        [*_case_cells(case), f"{case['ours_error']:.1%}", f"{case['peft_error']:.1%}"]
        for case in read("bf16_error")["cases"]
    ]
    return table("bf16_error", [*_CASE, "Our gradient's error", "PEFT's"], rows)


def _gpu_speedup(data: str, side: str) -> float:
    times = {case["side"]: case["step_ms"] for case in read("gpu")["cases"] if case["data"] == data}
    return _ratio(times["peft"], times[side], digits=0)


def gpu() -> str:
    rows = []
    for case in read("gpu")["cases"]:
        data, side = case["data"], case["side"]
        speedup = "" if side == "peft" else f"{_gpu_speedup(data, side):.1f}×"
        step, kernels = f"{case['step_ms']:.0f}", f"{case['kernel_ms']:.0f}"
        rows.append([f"{data} × {case['batch']}", _GPU_SIDES[side], step, speedup, kernels])
    return table("gpu", ["Data × batch", "Trainer", "Step, ms", "Speed-up", "In kernels, ms"], rows)


def memory() -> str:
    rows = []
    for case in read("memory")["cases"]:
        peft = f"{case['peft_mb']:,.0f}" if "peft_mb" in case else "not measured"
        rows.append([*_case_cells(case), f"{case['ours_mb']:,.0f}", peft])
    return table("memory", [*_CASE, "Ours, MB", "PEFT, MB"], rows)


def memory_estimates() -> str:
    rows = []
    for case in read("memory_estimates")["cases"]:
        setting = f"`{case['setting']}`" if case["setting"] else ""
        sizes = [case["weights_gb"], case["activations_gb"]]
        rows.append([case["backbone"], case["layout"], setting, *sizes])
    columns = ["Backbone", "Layout", "Setting", "Weights, GB", "Activations, GB"]
    return table("memory_estimates", columns, rows)


def ranks() -> str:
    cases, rows = read("ranks")["cases"], []
    for case in cases:
        alone, *layouts = case["seconds"].values()
        cells = [f"{seconds:.2f} ({_ratio(alone, seconds, digits=2):.1f}×)" for seconds in layouts]
        rows.append([*_case_cells(case), f"{alone:.2f}", *cells])
    return table("ranks", [*_CASE, *(f"{layout}, s" for layout in cases[0]["seconds"])], rows)


def prediction() -> str:
    rows = []
    for case in read("prediction")["cases"]:
        ours, peft = case["ours_rows_per_second"], case["peft_rows_per_second"]
        speedup = f"{_ratio(ours, peft, digits=1):.1f}×"
        rows.append(
            [*_case_cells(case), f"{case['rows']:,}", f"{ours:.1f}", f"{peft:.1f}", speedup]
        )
    return table("prediction", [*_CASE, "Rows", "Ours, rows/s", "PEFT, rows/s", "Speed-up"], rows)


def _runs(backbone: str, data: str, method: str) -> dict[str, Json]:
    """By our seed or PEFT's learning rate, with the default seed first."""
    prefix = f"{backbone} {data} {method} "
    runs = {
        name.removeprefix(prefix): run
        for name, run in read("quality").items()
        if name.startswith(prefix)
    }
    return dict(sorted(runs.items(), key=lambda item: item[0] != _SEED))


def _best(runs: dict[str, Json]) -> str:
    return max(runs, key=lambda rate: runs[rate]["score"])


def _points(run: Json, data: str) -> float:
    return round(run["score"] * (100 if data in _ACCURACY_SETS else 1), 1)


def scores() -> str:
    rows = []
    for data in (*_ACCURACY_SETS, *_BLEU_SETS):
        for backbone in _BACKBONES:
            row = [backbone, data]
            for method in (_SHALLOW, _DEEP):
                runs = _runs(backbone, data, method)
                row.append(", ".join(f"{_points(run, data):.1f}" for run in runs.values()))
            for method in (_PEFT, _LORA):
                runs = _runs(backbone, data, method)
                if runs:
                    rate = _best(runs)
                    row.append(f"{_points(runs[rate], data):.1f} ({rate})")
                else:
                    row.append("not run")
            rows.append(row)
    methods = ["Prompt tuning", "Prefix tuning", "PEFT's prompt tuning", "LoRA"]
    return table("quality", ["Backbone", "Data", *methods], rows)


def _time_to_reach(peft: Json, ours: Json) -> str:
    if ours["on"] != peft["on"]:
        return "timed on another machine"
    for seconds, accuracy in ours["curve"]:
        if accuracy >= peft["score"]:
            return f"{seconds:,.0f} ({_ratio(peft['seconds'], seconds, digits=0):.1f}×)"
    return "not reached"


def time_to_score() -> str:
    data, rows = _ACCURACY_SETS[0], []
    for backbone in _BACKBONES:
        runs = _runs(backbone, data, _PEFT)
        peft = runs[_best(runs)]
        ours = [_runs(backbone, data, method)[_SEED] for method in (_SHALLOW, _DEEP)]
        times = [_time_to_reach(peft, run) for run in ours]
        rows.append([backbone, f"{peft['seconds']:,.0f}", *times])
    columns = ["Backbone", "PEFT's prompt tuning, s", "Prompt tuning, s", "Prefix tuning, s"]
    return table("quality", columns, rows)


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


def speech() -> str:
    return _metrics("speech", "Recordings", test_accuracy="Test accuracy")


def starter() -> str:
    before, after = (case["validation_accuracy"] for case in read("starter")["cases"])
    change = f"from {before:.1%} untuned to **{after:.1%}**"
    return f"On the example's model-labelled validation rows, accuracy goes {change}."


def _score_gains(method: str, rival: str, sets: Sequence[str]) -> list[float]:
    """Our default seed's score less the rival's best, for each backbone and data set."""
    gains = []
    for data in sets:
        for backbone in _BACKBONES:
            ours, rivals = _runs(backbone, data, method)[_SEED], _runs(backbone, data, rival)
            gains.append(_points(ours, data) - _points(rivals[_best(rivals)], data))
    return gains


def headline() -> str:
    cpu = _span_by_backbone(read("speed")["cases"], _speedup)
    short, long = (_gpu_speedup(data, "ours") for data in ("clinc-domain", "squad"))
    compared = [case for case in read("memory")["cases"] if "peft_mb" in case]
    share = _span((case["ours_mb"] / case["peft_mb"] for case in compared), ".0%")
    accuracy = _span(_score_gains(_SHALLOW, _PEFT, _ACCURACY_SETS), "+.0f")
    over_lora = _span(_score_gains(_DEEP, _LORA, _ACCURACY_SETS), "+.0f")
    bleu = _span(_score_gains(_SHALLOW, _PEFT, _BLEU_SETS), "+.1f")
    lines = [
        "| Measure | Against Hugging Face PEFT |",
        "|---|---|",
        f"| Training speed, two CPU cores | {cpu} |",
        f"| Training speed, H200, 1B backbone | {short:.1f}× on short rows, {long:.1f}× on long |",
        f"| Training memory above the weights, long rows | {share} of PEFT's |",
        f"| Classification accuracy, prompt tuning | {accuracy} points |",
        f"| Classification accuracy, prefix tuning against LoRA | {over_lora} points |",
        f"| Free text, prompt tuning | {bleu} BLEU |",
    ]
    return "\n".join(lines)


TABLES: dict[str, Callable[[], str]] = {
    "bert-classification": bert_classification,
    "bert-retrieval": bert_retrieval,
    "bf16-error": bf16_error,
    "data": data,
    "gpu": gpu,
    "headline": headline,
    "memory": memory,
    "memory-estimates": memory_estimates,
    "prediction": prediction,
    "ranks": ranks,
    "scores": scores,
    "speech": speech,
    "speed": speed,
    "starter": starter,
    "time-to-score": time_to_score,
}


def chart() -> str:
    speedups = {}
    for case in read("speed")["cases"]:
        label = ", ".join([*_case_cells(case), f"{case['virtual_tokens']} virtual"])
        speedups[label] = [_speedup(case)]
    return draw_chart(speedups)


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
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def outdated() -> dict[Path, str]:
    """The files that differ from the results, with the text that each should have."""
    wanted = {page: fill(page) for page in pages()}
    wanted[ROOT / "docs" / "speed.svg"] = chart()
    return {
        path: text
        for path, text in wanted.items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }


def main() -> None:
    for path, text in outdated().items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
