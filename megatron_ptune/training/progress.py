"""Showing how far a run is: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megatron_ptune.console import is_first_rank, say
from megatron_ptune.errors import counted
from megatron_ptune.training.plan import Plan

_STEPS_AVERAGED = 20


class TrainingProgress:
    def __init__(self, total_steps: int, steps_per_line: int) -> None:
        self._total_steps, self._steps_per_line = total_steps, steps_per_line
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True, soft_wrap=True),
            redirect_stdout=False,
            disable=not (is_first_rank() and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=total_steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def show_step(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((tokens, seconds))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = timedelta(seconds=round((self._total_steps - step) * seconds / len(self._recent)))
        text = f"loss {loss:.4f}  {tokens / seconds:,.0f} tokens/s  {left} left"
        if not self._bar.disable:
            self._bar.update(self._task, completed=step, description=text)
        elif step % self._steps_per_line == 0 or step == self._total_steps:
            say(f"step {step}/{self._total_steps}  {text}")


def show_start(plan: Plan, device: str, resumed_step: int | None) -> None:
    model, backbone = plan.config.model, plan.backbone
    stages = ""
    if len(backbone.stages) > 1:
        stages = f" ({'+'.join(str(len(layers)) for layers in backbone.stages)} layers)"
    say(
        f"{backbone.folder.name} on {device}, {backbone.layout}{stages}, "
        f"precision {plan.config.trainer.precision}, {model.matmul} matmul"
    )
    if plan.total_steps:
        say(
            f"{model.method} of {', '.join(model.new_tasks)}: "
            f"{counted(len(plan.training_rows), 'row')}, {counted(plan.total_steps, 'step')} "
            f"of {model.global_batch_size}, rate {model.optim.lr:g}"
        )
    if resumed_step is not None:
        say(f"resuming after step {resumed_step}")


def show_validation(step: int, scores: dict[str, Any]) -> None:
    say(f"validation at step {step}: {_describe(scores)}")
    if len(scores["tasks"]) > 1:
        for task, own in scores["tasks"].items():
            say(f"  {task}: {_describe(own)}")


def _describe(scores: dict[str, Any]) -> str:
    accuracy = f", accuracy {scores['val_accuracy']:.1%}" if "val_accuracy" in scores else ""
    return f"loss {scores['val_loss']:.4f}{accuracy} on {scores['val_rows']:,} rows"
