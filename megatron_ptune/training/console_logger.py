"""What a run says about itself."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ptune.config.specs.execution import KernelChoice
from megatron_ptune.kernels.layer_kernels import PLAIN
from megatron_ptune.kernels.recurrence.linear_attention import LIBRARY, LinearAttention
from megatron_ptune.training.plan.exports import export_obstacles
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.errors import counted, first_few
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.progress_bar import ProgressBar

logger = get_logger(__name__)

_STEPS_AVERAGED = 20
_ACCURACIES = ("accuracy", "teacher_accuracy", "pair_accuracy", "reward_accuracy")


class ConsoleLogger(ProgressBar):
    """A progress bar with the loss and the speed, and a line for each validation."""

    def __init__(self, total_steps: int, steps_per_line: int) -> None:
        super().__init__("step", total_steps)
        self._steps_per_line = steps_per_line
        self._recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)

    def log(self, line: Mapping[str, Any]) -> None:
        step = line["step"]
        if "train_loss" not in line:
            show_scores(f"validation at step {step}", line)
            return
        self._recent.append((line["tokens"], line["step_seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        name = "reward" if "train_reward" in line else "loss"
        self.show(
            step,
            f"{name} {line[f'train_{name}']:.4f}  {tokens / seconds:,.0f} tokens/s",
            seconds / len(self._recent),
            deserves_a_line=step % self._steps_per_line == 0,
        )


def show_start(plan: RunPlan, kernels: KernelChoice, train_step: TrainStep) -> None:
    """Log the run's backbone, layout, kernels and length, and how many rows were cut."""
    placement, loop, prompts = plan.placement, plan.loop, plan.prompts
    layout = str(placement.layout)
    if len(placement.stages) > 1:
        layout += f" ({'+'.join(str(len(layers)) for layers in placement.stages)} layers)"
    logger.info(
        f"{plan.backbone.folder.name} on {train_step.world.device.type}, {layout}, "
        f"precision {kernels.precision}; {', '.join(_routines(plan, kernels, train_step))}"
    )
    if loop.schedule.total_steps:
        logger.info(
            f"{prompts.method} of {', '.join(prompts.tasks)}: "
            f"{counted(len(plan.data.training), 'row')}, "
            f"{counted(loop.schedule.total_steps, 'step')} of {loop.batch.global_size}, "
            f"rate {train_step.peak_lr:g}"
        )
        _show_exports(plan)
    _count_truncated_rows(plan)


def show_scores(title: str, scores: Mapping[str, Any]) -> None:
    """Log the overall scores, and each task's if there are several."""
    logger.info(f"{title}: {_describe(scores)}")
    if len(scores["tasks"]) > 1:
        for task, task_scores in scores["tasks"].items():
            logger.info(f"  {task}: {_describe(task_scores)}")


def _show_exports(plan: RunPlan) -> None:
    by_formats = defaultdict(list)
    for name, task in plan.prompts.tasks.items():
        obstacles = export_obstacles(plan, task)
        by_formats[", ".join(x for x, reason in obstacles.items() if reason is None)].append(name)
    for formats, tasks in by_formats.items():
        exports = f"export as {formats}" if formats else "export to nothing (ptune check says why)"
        logger.info(f"{first_few(tasks)} will run in ptune serve, and {exports}")


def _count_truncated_rows(plan: RunPlan) -> None:
    counts = []
    for split in ("training", "validation", "test"):
        rows = getattr(plan.data, split)
        if cut := rows.total("truncated"):
            counts.append(f"{cut:,} of {counted(len(rows), f'{split} row')}")
    if counts:
        logger.warning(f"Cut to fit model.data.max_seq_length: {', '.join(counts)}.")


def _routines(plan: RunPlan, kernels: KernelChoice, train_step: TrainStep) -> Iterator[str]:
    model = train_step.runner.model
    matmul = "Transformer Engine" if model.stage.runtime.uses_te else kernels.matmul
    weights = plan.kernels.weight_format
    if generic := plan.backbone.architecture.generic:
        yield f"transformers' {generic.class_name}"
    yield f"{'FP8' if weights.fp8 else matmul} matmul"
    if weights.quantization:
        yield f"{weights.quantization} weights"
    elif plan.kernels.keeps_published and plan.backbone.pretrained.config.get(
        "quantization_config"
    ):
        yield "weights as published"
    if weights.integer_products:
        yield "integer products"
    yield from [kernel.name for kernel in model.stage.runtime.attention] or ["tiled attention"]
    if model.stage.runtime.kernels is not PLAIN:
        yield "fused kernels"
    delta_rules = model.stage.runtime.delta_rules
    if isinstance(delta_rules.with_gradients, LinearAttention):
        yield LIBRARY
    elif isinstance(delta_rules.without_gradients, LinearAttention):
        yield f"{LIBRARY} for validation"
    if model.recorder is not None:
        yield "CUDA graphs"
    if train_step.optimizer is not None:
        kind = type(train_step.optimizer)
        yield f"{'Apex ' if kind.__module__.startswith('apex') else ''}{kind.__name__}"


def _describe(scores: Mapping[str, Any]) -> str:
    numbers = {key: x for key, x in scores.items() if not isinstance(x, dict | list)}
    values = {key.removeprefix("val_"): x for key, x in numbers.items()}
    rows = values.pop("rows")
    values.pop("step", None)
    shown = (f"{key} {_number(key, x)}" for key, x in values.items())
    return f"{', '.join(shown)} on {counted(rows, 'row')}"


def _number(key: str, value: float) -> str:
    if key in ("truncated", "changed_answers") or key.endswith("_saved"):
        return f"{value:,.0f}"
    is_share = key in (*_ACCURACIES, "gap_closed") or "agreement" in key
    return f"{value:.1%}" if is_share else f"{value:.4f}"
