"""What a run says about itself."""

import logging
from collections import deque
from typing import Any

from megatron_ptune.planning.run_plan import Plan
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.progress_bar import ProgressBar

logger = logging.getLogger(__name__)

_STEPS_AVERAGED = 20


class TrainingProgress(ProgressBar):
    def __init__(self, total_steps: int, steps_per_line: int) -> None:
        super().__init__("step", total_steps)
        self._steps_per_line = steps_per_line
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)

    def show_step(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((tokens, seconds))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        self.show(
            step,
            f"loss {loss:.4f}  {tokens / seconds:,.0f} tokens/s",
            seconds / len(self._recent),
            deserves_a_line=step % self._steps_per_line == 0,
        )


def show_start(plan: Plan, tuner: TrainStep, resumed_step: int | None) -> None:
    model, backbone = plan.config.model, plan.backbone
    runtime, stages = tuner.objective.stage.runtime, ""
    products = "Transformer Engine" if runtime.uses_te else model.matmul
    kernels = [
        f"{products}{' FP8' if model.fp8 else ''} matmul",
        f"{'flash' if runtime.flash else 'padded'} attention",
    ]
    if tuner.objective.model.replayer is not None:
        kernels.append("CUDA graphs")
    if tuner.optimizer is not None:
        kind = type(tuner.optimizer)
        kernels.append(f"{'Apex ' if kind.__module__.startswith('apex') else ''}{kind.__name__}")
    if len(backbone.stages) > 1:
        stages = f" ({'+'.join(str(len(layers)) for layers in backbone.stages)} layers)"
    logger.info(
        f"{backbone.folder.name} on {runtime.world.device.type}, {backbone.layout}{stages}, "
        f"precision {plan.config.trainer.precision}; {', '.join(kernels)}"
    )
    if plan.total_steps:
        logger.info(
            f"{model.method} of {', '.join(model.new_tasks)}: "
            f"{counted(len(plan.training), 'row')}, {counted(plan.total_steps, 'step')} "
            f"of {model.global_batch_size}, rate {model.optim.lr:g}"
        )
    if resumed_step is not None:
        logger.info(f"resuming after step {resumed_step}")


def show_scores(title: str, scores: dict[str, Any]) -> None:
    logger.info(f"{title}: {_describe(scores)}")
    if len(scores["tasks"]) > 1:
        for task, own in scores["tasks"].items():
            logger.info(f"  {task}: {_describe(own)}")


def _describe(scores: dict[str, Any]) -> str:
    values = {key.removeprefix("val_"): x for key, x in scores.items() if not isinstance(x, dict)}
    rows = values.pop("rows")
    shown = (
        f"{key} {x:.1%}" if key == "accuracy" else f"{key} {x:.4f}" for key, x in values.items()
    )
    return f"{', '.join(shown)} on {counted(rows, 'row')}"
