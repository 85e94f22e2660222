"""Keeping a new prompt in view where every layer of the backbone has a sliding window."""

from dataclasses import replace

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.prompt_reach import distance_from_prompt, reach_of
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, counted, first_few
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def with_prompt_in_view(
    task: TaskSpec, rows: Examples, architecture: Architecture, *, is_open: bool, resumes: bool
) -> TaskSpec:
    """Returns the task with its default of `visible_beyond_window`, checked against its rows.

    Only a deep prompt can be made visible. A shallow one, or a text in its place, is input like any
    other. A row that hides the prompt is refused, but a run that has begun is not stopped.
    """
    if task.depth is None or not architecture.is_all_windowed:
        return task
    is_open = is_open and not resumes
    if is_open and task.depth != "input":
        task = _visible(task)
    replaced = OBJECTIVES[task.objective].prompt_replaces
    if task.global_keys and not replaced:
        return task

    distances = _distances_beyond_a_window(task, rows, architecture)
    reach = reach_of(architecture)
    hidden = [origin for origin, distance in distances if distance > reach]
    subject = f"{replaced} for {task.name!r}" if replaced else f"the prompt of {task.name!r}"
    problem = (
        f"The backbone's sliding windows carry a token's effect {reach:,} tokens on, so {subject} "
        f"cannot affect the answers of {counted(len(hidden), 'row')}: {first_few(hidden)}."
    )
    if hidden and not resumes:
        raise UserError(f"{problem} {_fix(task)}.")
    if hidden:
        logger.warning(f"{problem} {_fix(task)}.")
    elif distances:
        logger.warning(
            f"Every layer has a window, so the answers of {counted(len(distances), 'row')} see "
            f"{subject} only through the tokens between. {_fix(task)}."
        )
    return _visible(task) if is_open else task


def _visible(task: TaskSpec) -> TaskSpec:
    return replace(task, template=replace(task.template, visible_beyond_window=True))


def _distances_beyond_a_window(
    task: TaskSpec, rows: Examples, architecture: Architecture
) -> list[tuple[str, int]]:
    """Returns the origin of each row whose answer no layer sees the prompt from, and how far."""
    if OBJECTIVES[task.objective].learns_answers and not task.template.has_answer:
        return []
    window = max(architecture.windows)
    long_rows = rows.where(rows.lengths() >= window).rows
    distances = (
        (x.origin, distance_from_prompt(x.decoder_ids[: x.answer_start])) for x in long_rows
    )
    return [(origin, distance) for origin, distance in distances if distance >= window]


def _fix(task: TaskSpec) -> str:
    if OBJECTIVES[task.objective].prompt_replaces:
        return "No setting keeps that text in view, so shorten the rows"
    if task.depth != "input":
        return "Set the task's visible_beyond_window: true"
    return (
        "Set model.virtual_prompt_style=deep-prompt-tuning, whose prompt stays visible. Or move "
        "the marker nearer to the answer, or cut the rows with model.data.max_seq_length"
    )
