"""The cells in which scores are compared, and their runs as quality.json names them."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.markdown import Json

T5, GPT2 = "google/flan-t5-small", "distilbert/distilgpt2"
CHAT_MODEL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
UNSEEN_T5 = "google-t5/t5-small"
CLINC, BANKING, E2E, SQUAD, PASSAGES = "clinc-domain", "banking77", "e2e", "squad", "passages"

PROMPT, PREFIX, ADAPTER = "prompt", "prefix", "lora"
PEFT_PROMPT, PEFT_LORA = "peft-prompt", "peft-lora"
WHITENING = "whitening"
SEEDS = 1234, 1, 2


@dataclass(frozen=True)
class Cell:
    backbone: str
    data: str
    steps: int
    seeds: int = 1
    has_prompts: bool = False
    """Whether prefixes are measured too, and on classes prompts."""
    precision: str = "32"
    """That of both sides' matmuls."""

    @property
    def has_classes(self) -> bool:
        """Then the score is the test accuracy, and otherwise the validation loss."""
        return self.data in (CLINC, BANKING)

    @property
    def is_held_out(self) -> bool:
        """Whether its backbone, or its data, had no part in choosing the adapter's defaults."""
        return self.backbone == UNSEEN_T5 or self.data == BANKING

    @property
    def timing_name(self) -> str:
        """That of its steps' times in the results."""
        return f"{Path(self.backbone).name} {self.data} {self.precision} seconds"

    def merit(self, score: float) -> float:
        """Returns the score with the sign that makes more better."""
        return score if self.has_classes else -score

    def __str__(self) -> str:
        return f"{Path(self.backbone).name} {self.data} {self.steps}"


class Run(NamedTuple):
    cell: Cell
    method: str
    seed: int = SEEDS[0]
    rate: float | None = None
    """PEFT's. We have our default."""
    steps: int | None = None
    """Fewer than the cell's, to find when an adapter reaches LoRA's score."""

    def __str__(self) -> str:
        words = [str(self.cell), self.method, f"seed={self.seed}"]
        words += [f"rate={self.rate}"] if self.rate else []
        return " ".join(words + ([f"steps={self.steps}"] if self.steps else []))


_SMALL = GPT2, T5
CELLS = (
    *(Cell(x, E2E, 100, seeds=3, has_prompts=True) for x in _SMALL),
    Cell(CHAT_MODEL, SQUAD, 100, has_prompts=True),
    *(Cell(x, CLINC, 300, seeds=3, has_prompts=True) for x in _SMALL),
    *(Cell(x, BANKING, 300, has_prompts=True) for x in _SMALL),
    *(Cell(x, CLINC, 100, seeds=3) for x in _SMALL),
    Cell(PYTHIA, CLINC, 100, seeds=3),
    Cell(PYTHIA, E2E, 100, seeds=3),
    *(Cell(UNSEEN_T5, x, 100, seeds=3, precision="bf16") for x in (CLINC, E2E)),
    Cell(CHAT_MODEL, CLINC, 100),
    *(Cell(x, PASSAGES, 100, precision="bf16") for x in (*_SMALL, CHAT_MODEL)),
    *(Cell(x, E2E, 300, seeds=3, precision="bf16") for x in _SMALL),
    Cell(CHAT_MODEL, CLINC, 300),
    Cell(CHAT_MODEL, E2E, 300, precision="bf16"),
)

RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 1.5, 5.0)
_SHORTER_SHARES = 0.3, 0.5, 0.7


def scores_by_rate(results: Json, cell: Cell, method: str) -> dict[float, float]:
    """Returns PEFT's score with the first seed, at each rate that has been tried."""
    names = {rate: str(Run(cell, method, rate=rate)) for rate in RATES}
    return {rate: results[name]["score"] for rate, name in names.items() if name in results}


def best_rate(results: Json, cell: Cell, method: str) -> float | None:
    """Returns PEFT's best rate, once a worse one has been tried on each side of it."""
    scores = scores_by_rate(results, cell, method)
    best = max(scores, key=lambda rate: cell.merit(scores[rate]), default=None)
    return best if best is not None and min(scores) < best < max(scores) else None


def paired_runs(results: Json, cell: Cell) -> list[tuple[Run, Run]]:
    """Returns our adapter's run and LoRA's, for each seed that both have."""
    rate = best_rate(results, cell, PEFT_LORA)
    pairs = ((Run(cell, ADAPTER, x), Run(cell, PEFT_LORA, x, rate)) for x in SEEDS)
    return [pair for pair in pairs if all(str(run) in results for run in pair)]


def mean_score(results: Json, runs: tuple[Run, ...]) -> float:
    return fmean(results[str(run)]["score"] for run in runs)


def shorter_runs(cell: Cell) -> list[Run]:
    """Returns the adapter's runs of fewer steps, each with a whole schedule, the shortest first."""
    return [Run(cell, ADAPTER, steps=round(share * cell.steps)) for share in _SHORTER_SHARES]


def reaches(results: Json, run: Run, other: Run) -> bool:
    """Whether one run's score is as good as another's."""
    ours, theirs = (run.cell.merit(results[str(x)]["score"]) for x in (run, other))
    return ours >= theirs
