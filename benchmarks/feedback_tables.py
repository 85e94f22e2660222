"""The tables of learning from preferences and rewards."""

from benchmarks.markdown import NOT_MEASURED, Json, ratio, read, table

_METHODS = {"lora": "Adapter", "prefix": "Prefix"}
_SIGNALS = ("labels", "pairs", "marks", "reward", "checker")


def feedback_scores() -> str:
    cases = {(x["method"], x["signal"]): x for x in read("feedback_scores")["cases"]}
    rows = [
        [title, *(_score(cases.get((method, signal))) for signal in _SIGNALS)]
        for method, title in _METHODS.items()
    ]
    return table("feedback_scores", ["Method", *map(str.capitalize, _SIGNALS)], rows)


def _score(case: Json | None) -> str:
    if case is None:
        return NOT_MEASURED
    if "accuracy" in case:
        return f"{100 * case['accuracy']:.1f}"
    gain, low, high = (100 * case["gain"][key] for key in ("value", "low", "high"))
    return f"{100 * case['start']:.1f} {gain:+.1f} ({low:.1f} to {high:.1f})"


def feedback_speed() -> str:
    rows = []
    for case in read("feedback_speed")["cases"]:
        peers = case["trl"], case["trl-checkpointing"]
        row = [f"{case['objective'].upper()}, {case['data']} × {case['batch']}"]
        row += [f"{peer['seconds']:.1f}, {peer['mb']:,}" for peer in peers]
        for ours in (case["ours"], case["ours-same-matmul"]):
            lead = ratio(min(x["seconds"] for x in peers), ours["seconds"], digits=1)
            row.append(f"{ours['seconds']:.1f} ({lead:.1f}×), {ours['mb']:,}")
        rows.append(row)
    columns = ["Case", "TRL: s, MB", "TRL, checkpointing", "Ours", "Ours, with TRL's matmul"]
    return table("feedback_speed", columns, rows)
