"""The tables of test scores, from quality.json."""

from collections.abc import Sequence

from benchmarks.markdown import Json, ratio, read, span, table

_SHALLOW, _DEEP = "prompt-tuning", "deep-prompt-tuning"
_PEFT, _LORA = "peft-prompt-tuning", "peft-lora"
_SEED = "1234"
_BACKBONES = ("flan-t5-small", "distilgpt2")
_ACCURACY_SETS, _BLEU_SETS = ("clinc-domain", "banking77"), ("e2e",)
_LOSS_CASES = [*((x, "e2e") for x in _BACKBONES), ("SmolLM2-135M-Instruct", "squad")]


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


def free_text() -> str:
    rows = []
    for backbone, data in _LOSS_CASES:
        ours, rivals = _runs(backbone, data, "deep-loss")[_SEED], _runs(backbone, data, "lora-loss")
        rate = min(rivals, key=lambda rate: rivals[rate]["score"])
        loss, best = ours["score"], rivals[rate]["score"]
        losses = [f"{loss:.3f} ({ratio(loss, best, digits=3) - 1:+.1%})", f"{best:.3f} ({rate})"]
        rows.append(
            [backbone, data, *losses, *(f"{x['seconds']:,.0f}" for x in (ours, rivals[rate]))]
        )
    columns = ["Backbone", "Data", "Prefix tuning", "LoRA", "Prefix tuning, s", "LoRA, s"]
    return table("quality", columns, rows)


def _time_to_reach(peft: Json, ours: Json) -> str:
    if ours["on"] != peft["on"]:
        return "timed on another machine"
    for seconds, accuracy in ours["curve"]:
        if accuracy >= peft["score"]:
            return f"{seconds:,.0f} ({ratio(peft['seconds'], seconds, digits=0):.1f}×)"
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


def _score_gains(method: str, rival: str, sets: Sequence[str]) -> list[float]:
    """Our default seed's score less the rival's best, for each backbone and data set."""
    gains = []
    for data in sets:
        for backbone in _BACKBONES:
            ours, rivals = _runs(backbone, data, method)[_SEED], _runs(backbone, data, rival)
            gains.append(_points(ours, data) - _points(rivals[_best(rivals)], data))
    return gains


def score_headlines() -> list[tuple[str, str]]:
    accuracy = span(_score_gains(_SHALLOW, _PEFT, _ACCURACY_SETS), "+.0f")
    over_lora = span(_score_gains(_DEEP, _LORA, _ACCURACY_SETS), "+.0f")
    bleu = span(_score_gains(_SHALLOW, _PEFT, _BLEU_SETS), "+.1f")
    return [
        ("Classification accuracy, prompt tuning", f"{accuracy} points"),
        ("Classification accuracy, prefix tuning against LoRA", f"{over_lora} points"),
        ("Free text, prompt tuning", f"{bleu} BLEU"),
    ]
