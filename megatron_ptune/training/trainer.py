"""The loop: step, validate, save, until the run is done or asked to stop."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

from megatron_ptune.data.rows import Row
from megatron_ptune.parallel.world import World
from megatron_ptune.planning.run_plan import Plan
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.optim.lr_schedule import learning_rate
from megatron_ptune.training.progress import TrainingProgress, show_scores
from megatron_ptune.training.selection import has_stalled
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.train_step import StepResult, TrainStep
from megatron_ptune.training.validator import Validator
from megatron_ptune.utils.errors import PtuneError, RunInterruptedError, counted

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, plan: Plan, tuner: TrainStep, keeper: Checkpointer, world: World, stop: StopRequests
    ) -> None:
        self._plan, self._tuner, self._keeper, self._world = plan, tuner, keeper, world
        self._stop, self._progress = stop, keeper.progress
        self._validator = Validator(plan, tuner.objective.stage, self._stop_if_asked)
        self._is_saved = True
        tuner.wants_to_stop = lambda: stop.reason() is not None

    def run(self) -> str:
        """Returns why the run is finished, or else saves and raises RunInterruptedError."""
        plan, progress, may_stop = self._plan, self._progress, True
        with TrainingProgress(plan.total_steps, plan.config.trainer.log_every_n_steps) as bar:
            while True:
                if progress.step >= plan.total_steps and progress.step not in progress.validations:
                    progress.validation_is_due = bool(plan.validation)
                if progress.validation_is_due:
                    self._validate()
                if reason := self._reason_to_finish():
                    self._save()
                    return reason
                if may_stop:
                    self._stop_if_asked()
                may_stop = self._train(bar).a_rank_wants_to_stop

    def test(self) -> None:
        """Score the prompts that went into the archive."""
        report = self._validator.test(self._keeper.final_prompts())
        self._keeper.write_test_report(report)
        show_scores("test", report)

    def report(self) -> None:
        self._keeper.write_report(self._validator.compare(self._keeper.final_prompts()))

    def _train(self, bar: TrainingProgress) -> StepResult:
        plan, progress, started = self._plan, self._progress, time.perf_counter()
        samples_before = progress.consumed_samples
        rows = plan.batch(samples_before)
        lr = learning_rate(plan.config.model.optim, progress.step, plan.total_steps)
        result = self._tuner.step(rows, progress.step + 1, lr)
        progress.step += 1
        progress.consumed_samples += len(rows)
        progress.validation_is_due = plan.validates_after(progress, samples_before)
        self._is_saved = False

        tokens, seconds = sum(map(len, rows)), time.perf_counter() - started
        line: dict[str, Any] = {
            "train_loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "consumed_samples": progress.consumed_samples,
            "tokens": tokens,
            "step_seconds": seconds,
        }
        if plan.config.trainer.precision == "16":
            line["loss_scale"] = result.loss_scale
        if not result.applied:
            line["skipped_rows"] = [row.origin for row in rows]
        self._keeper.log(line)
        bar.show_step(progress.step, result.loss, tokens, seconds)
        self._count_skipped(result, rows)
        interval = plan.config.exp_manager.checkpoint_callback_params.every_n_train_steps
        if interval and progress.step % interval == 0 and not progress.validation_is_due:
            self._save()
        return result

    def _count_skipped(self, result: StepResult, rows: Sequence[Row]) -> None:
        progress, trainer = self._progress, self._plan.config.trainer
        if result.applied:
            progress.skipped_in_a_row = 0
            return
        progress.skipped_steps += 1
        if result.scale_was_too_high:
            fault = f"Step {progress.step} was skipped: loss scale {result.loss_scale:g} overflows."
            fix = "Lower model.native_amp_init_scale, or raise trainer.precision."
        else:
            progress.skipped_in_a_row += 1
            fault = (
                f"Step {progress.step} had a loss of {result.loss:g} and a gradient norm of "
                f"{result.grad_norm:g}, and was skipped. Its rows: {_origins(rows)}."
            )
            fix = "Check those rows, lower model.optim.lr, or raise trainer.precision."
        if progress.skipped_steps == self._plan.total_steps:
            raise PtuneError(f"{fault} So was every other, and nothing was learned. {fix}")
        if progress.skipped_in_a_row >= trainer.max_skipped_steps:
            raise PtuneError(
                f"{fault} That makes {progress.skipped_in_a_row} steps in a row. {fix}"
            )
        logger.warning(fault)

    def _validate(self) -> None:
        scores = self._validator.validate(self._tuner.table.finished())
        self._keeper.note_validation(scores)
        show_scores(f"validation at step {self._progress.step}", scores)
        self._is_saved = False
        self._save()

    def _reason_to_finish(self) -> str | None:
        rule = self._plan.config.exp_manager.early_stopping
        if self._progress.step >= self._plan.total_steps:
            return f"reached step {self._progress.step}"
        if rule is not None and has_stalled(self._progress.validations, rule):
            waited = counted(rule.patience, "validation")
            return f"stopped early: {rule.monitor} has not improved in {waited}"
        return None

    def _stop_if_asked(self) -> None:
        """A request to any rank stops them all, at the same place."""
        everyone, reason = self._world.everyone, self._stop.reason()
        if everyone.all_reduce_(torch.tensor(int(reason is not None), device=self._world.device)):
            self._save()
            # This exchange also keeps the other ranks alive until the leader has saved.
            reason = next(filter(None, everyone.all_gather_object(reason)))
            raise RunInterruptedError(
                f"Stopped by {reason} after step {self._progress.step}. Run the same command "
                "again to resume."
            )

    def _save(self) -> None:
        if not self._is_saved:
            self._keeper.save_checkpoint()
            self._is_saved = True


def _origins(rows: Sequence[Row]) -> str:
    """`a.jsonl, line 3, 7; b.jsonl, line 1`."""
    lines: dict[str, list[str]] = {}
    for row in rows:
        file, _, line = row.origin.rpartition(" ")
        lines.setdefault(file, []).append(line)
    return "; ".join(f"{file} {', '.join(own)}" for file, own in lines.items())
