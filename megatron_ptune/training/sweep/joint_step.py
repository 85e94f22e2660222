"""The next step of several runs, in one pass through the backbone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from megatron_ptune.config.specs.hyperparameters import micro_batch_size, rows_that_fill_a_pass
from megatron_ptune.data.rows import Row
from megatron_ptune.model.prompts.bundles import BundledParts
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.training.train_step import StepResult
from megatron_ptune.training.training_run import TrainingRun


def passes(runs: Sequence[TrainingRun]) -> Iterator[list[TrainingRun]]:
    """Yields the runs in groups whose batches fill one pass.

    A pass saves nothing once it is full, and multiplies each token by all of its adapters.
    """
    alike = defaultdict(list)
    for run in runs:
        prompts, is_overflowing = run.plan.prompts, run.progress.skipped_in_a_row > 0
        alike[run if is_overflowing else (prompts.style, prompts.lora)].append(run)
    for group in alike.values():
        plan = max((run.plan for run in group), key=lambda x: x.loop.batch.global_size)
        size = max(1, _room(group[0]) // plan.loop.batch.global_size)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def measure_together(
    runs: Sequence[TrainingRun], batches: Sequence[Sequence[Row]], wants_to_stop: bool
) -> list[StepResult]:
    """Fills each run's gradients as its own step would, and returns its result.

    If one run overflows, the results of the others may not be finite either.
    """
    tasks, loss_numbers, rows, bundles, tensors = {}, {}, [], [], []
    prompts = [run.step.table(run.progress.step + 1) for run in runs]
    leaves = [x.as_leaves() for x in prompts]
    for number, (run, batch, own) in enumerate(zip(runs, batches, leaves, strict=True)):
        for name, task in run.plan.prompts.tasks.items():
            tasks[_joint(number, name)] = replace(task, name=_joint(number, name))
            loss_numbers[_joint(number, name)] = number
        rows += [replace(row, task=_joint(number, row.task)) for row in batch]
        bundles += [x._replace(task=_joint(number, x.task)) for x in own.bundles]
        tensors += own.tensors
    model = runs[0].step.runner.model
    runner = BatchRunner(model, tasks, _micro_rows(runs[0], len(rows)), loss_numbers=loss_numbers)
    packed = runner.prepare(rows)
    # The pass takes the mean over all runs, which would leave each a part of its scale.
    scale = len(runs) * min(run.step.scale for run in runs)
    parts = runner.backward(packed, BundledParts(list(tasks), bundles, tensors), scale)

    totals, total = [], sum(packed.divisors.values())
    for number, run in enumerate(runs):
        names = {name: _joint(number, name) for name in run.plan.prompts.tasks}
        shares = {x: packed.divisors[y] / total for x, y in names.items() if y in packed.divisors}
        weights = {name: scale * share for name, share in shares.items()}
        run.step.take_gradients(prompts[number], leaves[number], weights)
        loss = parts[number] / sum(shares.values())
        totals.append((run.step.totals(loss, wants_to_stop), shares))
    return [run.step.result_of(*x) for run, x in zip(runs, totals, strict=True)]


def _joint(number: int, task: str) -> str:
    return f"{number} {task}"


def _room(run: TrainingRun) -> int:
    return rows_that_fill_a_pass(
        run.plan.placement.layout, run.plan.loop.batch.most_in_a_microbatch
    )


def _micro_rows(run: TrainingRun, rows: int) -> int:
    return micro_batch_size(
        run.plan.placement.layout, rows, run.plan.loop.batch.most_in_a_microbatch
    )
