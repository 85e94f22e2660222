"""The tables of scores, from quality.json. A cell is in one once it has a seed, and its times."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.markdown import grid, ratio, read, span, table
from benchmarks.score_cells import (
    ADAPTER,
    CELLS,
    PEFT_LORA,
    PEFT_PROMPT,
    PREFIX,
    PROMPT,
    WHITENING,
    Cell,
    Run,
    best_rate,
    mean_score,
    paired_runs,
    reaches,
    scores_by_rate,
    shorter_runs,
)

_Pair = tuple[float, float]
"""Our score, and PEFT's."""


def _cells(*, with_prompts: bool = False) -> list[Cell]:
    results = read("quality")
    cells = (x for x in CELLS if paired_runs(results, x) and x.timing_name in results)
    chosen = (x for x in cells if x.has_prompts or not with_prompts)
    return sorted(chosen, key=lambda x: (x.is_held_out, not x.has_classes, x.data, x.steps))


def _labels(cell: Cell) -> list[str]:
    return [Path(cell.backbone).name, cell.data]


def _shown(cell: Cell, score: float) -> str:
    return f"{100 * score:.1f}" if cell.has_classes else f"{score:.3f}"


def _difference(cell: Cell, ours: float, theirs: float) -> float:
    """In points of accuracy, or as a share of the loss, between the scores as they are shown."""
    if cell.has_classes:
        return round(100 * ours, 1) - round(100 * theirs, 1)
    return ratio(ours, theirs, digits=3) - 1


def _with_difference(cell: Cell, ours: float, theirs: float) -> str:
    form = "+.1f" if cell.has_classes else "+.1%"
    return f"{_shown(cell, ours)} ({_difference(cell, ours, theirs):{form}})"


def _adapter_and_lora(cell: Cell) -> _Pair:
    results = read("quality")
    ours, theirs = zip(*paired_runs(results, cell), strict=True)
    return mean_score(results, ours), mean_score(results, theirs)


def _first_seed(cell: Cell, method: str, rival: str) -> _Pair:
    results = read("quality")
    rivals = scores_by_rate(results, cell, rival).values()
    return results[str(Run(cell, method))]["score"], max(rivals, key=cell.merit)


def _sooner(cell: Cell) -> str:
    """Returns LoRA's time over that of our shortest run that reaches its score."""
    results = read("quality")
    seconds = results[cell.timing_name]
    lora = Run(cell, PEFT_LORA, rate=best_rate(results, cell, PEFT_LORA))
    for run in (*shorter_runs(cell), Run(cell, ADAPTER)):
        if str(run) in results and reaches(results, run, lora):
            ours = seconds[WHITENING] + (run.steps or cell.steps) * seconds[ADAPTER]
            return f"{cell.steps * seconds[PEFT_LORA] / ours:.1f}×"
    return "not reached"


def adapter_scores() -> str:
    results, rows = read("quality"), []
    for cell in _cells():
        ours, theirs = _adapter_and_lora(cell)
        backbone, data = _labels(cell)
        row = [backbone, data + "*" * cell.is_held_out, cell.steps, len(paired_runs(results, cell))]
        lora = f"{_shown(cell, theirs)} ({best_rate(results, cell, PEFT_LORA)})"
        rows.append([*row, _with_difference(cell, ours, theirs), lora, _sooner(cell)])
    columns = ["Backbone", "Data", "Steps", "Seeds", "Adapter", "LoRA (rate)", "Sooner"]
    return table("quality", columns, rows)


def prompt_scores() -> str:
    rows = []
    for cell in (x for x in _cells(with_prompts=True) if x.has_classes):
        ours, theirs = _first_seed(cell, PROMPT, PEFT_PROMPT)
        rows.append([*_labels(cell), _with_difference(cell, ours, theirs), _shown(cell, theirs)])
    return grid(["Backbone", "Data", "Prompt", "PEFT's prompt"], rows)


def prefix_scores() -> str:
    rows = [
        [*_labels(x), x.steps, _with_difference(x, *_first_seed(x, PREFIX, PEFT_LORA))]
        for x in _cells(with_prompts=True)
    ]
    return grid(["Backbone", "Data", "Steps", "Prefix (against LoRA)"], rows)


def _summary(pairs: Iterable[tuple[Cell, _Pair]]) -> str:
    differences = [(cell.has_classes, _difference(cell, *pair)) for cell, pair in pairs]
    points = [x for has_classes, x in differences if has_classes]
    losses = [x for has_classes, x in differences if not has_classes]
    on_text = f", and {span(losses, '+.1%')} of loss on free text" if losses else ""
    return f"{span(points, '+.1f')} points of accuracy{on_text}"


def score_headlines() -> list[tuple[str, str]]:
    cells = _cells(with_prompts=True)
    prompts = ((x, _first_seed(x, PROMPT, PEFT_PROMPT)) for x in cells if x.has_classes)
    prefixes = ((x, _first_seed(x, PREFIX, PEFT_LORA)) for x in cells)
    adapters = ((x, _adapter_and_lora(x)) for x in _cells())
    return [
        ("A prompt, against PEFT's", _summary(prompts)),
        ("A prefix, against LoRA at its best rate", _summary(prefixes)),
        ("An adapter, against LoRA at its best rate", _summary(adapters)),
    ]
