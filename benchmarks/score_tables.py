"""The tables of scores, from quality.json."""

from benchmarks.markdown import Json, grid, ratio, read, span, table

_SHALLOW, _DEEP, _ADAPTER = "prompt-tuning", "deep-prompt-tuning", "adapter"
_PEFT, _LORA = "peft-prompt-tuning", "peft-lora"
_BACKBONES = ("flan-t5-small", "distilgpt2")
_CLASS_CASES = [(x, data) for data in ("clinc-domain", "banking77") for x in _BACKBONES]
_LOSS_CASES = [*((x, "e2e") for x in _BACKBONES), ("SmolLM2-135M-Instruct", "squad")]
_DEEP_LOSS, _ADAPTER_LOSS, _LORA_LOSS = "deep-loss", "adapter-loss", "lora-loss"

_Case = tuple[str, str]
"""A backbone and a data set."""


def _best(case: _Case, method: str) -> tuple[float, str]:
    """Returns a rival's best score, and its rate. Our methods have one run, and its seed."""
    prefix = " ".join([*case, method, ""])
    runs: Json = {name: run for name, run in read("quality").items() if name.startswith(prefix)}
    scored = [(run["score"], name.removeprefix(prefix)) for name, run in runs.items()]
    return min(scored) if case in _LOSS_CASES else max(scored)


def _points(case: _Case, method: str) -> float:
    return round(100 * _best(case, method)[0], 1)


def _excess_loss(case: _Case, method: str) -> float:
    return ratio(_best(case, method)[0], _best(case, _LORA_LOSS)[0], digits=3) - 1


def scores() -> str:
    rows = []
    for case in _CLASS_CASES:
        ours = [f"{_points(case, method):.1f}" for method in (_SHALLOW, _DEEP, _ADAPTER)]
        rivals = [f"{_points(case, x):.1f} ({_best(case, x)[1]})" for x in (_PEFT, _LORA)]
        rows.append([*case, *ours, *rivals])
    methods = ["Prompt", "Prefix", "Adapter", "PEFT's prompt", "PEFT's LoRA"]
    return table("quality", ["Backbone", "Data", *methods], rows)


def free_text() -> str:
    rows = []
    for case in _LOSS_CASES:
        methods, (loss, rate) = (_DEEP_LOSS, _ADAPTER_LOSS), _best(case, _LORA_LOSS)
        ours = [f"{_best(case, x)[0]:.3f} ({_excess_loss(case, x):+.1%})" for x in methods]
        rows.append([*case, *ours, f"{loss:.3f} ({rate})"])
    return grid(["Backbone", "Data", "Prefix", "Adapter", "PEFT's LoRA"], rows)


def _gains(method: str, rival: str) -> str:
    gains = (_points(case, method) - _points(case, rival) for case in _CLASS_CASES)
    return f"{span(gains, '+.1f')} points of accuracy"


def _beside_lora(method: str, on_free_text: str) -> str:
    excess = span((_excess_loss(case, on_free_text) for case in _LOSS_CASES), "+.1%")
    return f"{_gains(method, _LORA)}, and {excess} of loss on free text"


def score_headlines() -> list[tuple[str, str]]:
    return [
        ("A prompt, against PEFT's", _gains(_SHALLOW, _PEFT)),
        ("A prefix, against LoRA at its best rate", _beside_lora(_DEEP, _DEEP_LOSS)),
        ("An adapter, against LoRA at its best rate", _beside_lora(_ADAPTER, _ADAPTER_LOSS)),
    ]
