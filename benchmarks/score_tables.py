"""The tables of test scores, from quality.json."""

from collections.abc import Sequence

from benchmarks.markdown import Json, grid, ratio, read, span, table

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
                    row.append("see below")
            rows.append(row)
    methods = ["Prompt tuning", "Prefix tuning", "PEFT's prompt tuning", "LoRA"]
    return table("quality", ["Backbone", "Data", *methods], rows)


def _loss_runs(backbone: str, data: str) -> tuple[Json, Json, str]:
    """Our prefix's run, LoRA's best run, and the learning rate of that."""
    rivals = _runs(backbone, data, "lora-loss")
    rate = min(rivals, key=lambda rate: rivals[rate]["score"])
    return _runs(backbone, data, "deep-loss")[_SEED], rivals[rate], rate


def _excess_loss(ours: Json, lora: Json) -> float:
    return ratio(ours["score"], lora["score"], digits=3) - 1


def free_text() -> str:
    rows = []
    for backbone, data in _LOSS_CASES:
        ours, lora, rate = _loss_runs(backbone, data)
        our_loss = f"{ours['score']:.3f} ({_excess_loss(ours, lora):+.1%})"
        rows.append([backbone, data, our_loss, f"{lora['score']:.3f} ({rate})"])
    return grid(["Backbone", "Data", "Prefix tuning", "LoRA"], rows)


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
    bleu = span(_score_gains(_SHALLOW, _PEFT, _BLEU_SETS), "+.1f")
    lora = span(_score_gains(_DEEP, _LORA, _ACCURACY_SETS), "+.1f")
    excess = span((_excess_loss(*_loss_runs(*case)[:2]) for case in _LOSS_CASES), ".1%")
    return [
        ("Prompt tuning against PEFT's", f"{accuracy} points of accuracy, and {bleu} BLEU"),
        ("Prefix tuning against LoRA on all linear layers", f"{lora} points of accuracy"),
        ("The same on free text", f"LoRA wins: our loss is {excess} higher"),
    ]
