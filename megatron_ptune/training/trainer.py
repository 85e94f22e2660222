"""The loop: step, validate, save, until the run is done or asked to stop."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from megatron_ptune.data.rows import Row
from megatron_ptune.formats.storage.stored_schema import Progress
from megatron_ptune.inference.feedback.rewards import RewardFailedError
from megatron_ptune.training.batch_feed import BatchFeed
from megatron_ptune.training.callbacks import Callback
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.loggers import MetricsLogger
from megatron_ptune.training.optim.lr_schedule import learning_rate
from megatron_ptune.training.plan.run_plan import LoopSpec, RunData
from megatron_ptune.training.rate_watch import RateWatch
from megatron_ptune.training.rollouts import Rollouts
from megatron_ptune.training.selection import has_stalled
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.train_step import StepResult, TrainStep
from megatron_ptune.training.validator import Validator
from megatron_ptune.utils.errors import DivergedError, RunInterruptedError, UserError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.text_files import with_nulls

logger = get_logger(__name__)


class Trainer:
    """The training loop. Every rank runs it, and all take the same turns."""

    def __init__(
        self,
        spec: LoopSpec,
        data: RunData,
        train_step: TrainStep,
        *,
        progress: Progress,
        checkpointer: Checkpointer,
        validator: Validator,
        rate_watch: RateWatch,
        rollouts: Rollouts | None,
        loggers: Sequence[MetricsLogger],
        callbacks: Sequence[Callback],
        stop: StopRequests,
    ) -> None:
        self._spec, self._data, self._train_step = spec, data, train_step
        self._checkpointer, self._validator, self._loggers = checkpointer, validator, loggers
        self._world, self._progress, self._stop = train_step.world, progress, stop
        self._rate_watch, self._callbacks = rate_watch, callbacks
        self._has_callbacks = any(self._world.everyone.all_gather_object(bool(callbacks)))
        self._total_steps = spec.schedule.total_steps
        self._feed = BatchFeed(data, train_step, spec.batch.micro_size, rollouts)
        # Answers that are yet to be sampled have no size.
        self._awaits_capture = train_step.runner.model.recorder is not None and rollouts is None
        self._is_saved = True

    def fit(self) -> str:
        """Returns why the run is finished, or else saves and raises RunInterruptedError."""
        may_stop = True
        while (reason := self.catch_up()) is None:
            if may_stop:
                self.stop_if_asked()
            if self._awaits_capture:
                self._capture_largest()
            may_stop = self.step().a_rank_wants_to_stop
        return reason

    def catch_up(self) -> str | None:
        """Runs any validation that is due. If the run is finished, it saves and returns why."""
        progress = self._progress
        if progress.validation_is_due:
            self._validate()
        reason = self._reason_to_finish()
        if reason is not None:
            if self._data.validation and progress.step not in progress.validations:
                progress.validation_is_due = True
                self._validate()
            self.save()
        return reason

    def stop_if_asked(self) -> None:
        """Save and raise RunInterruptedError on all ranks, if any of them is asked to stop."""
        everyone, reason = self._world.everyone, self._stop.reason()
        if not self._on_any_rank(bool(reason)):
            return
        self.save()
        # This exchange also keeps the other ranks alive until the leader has saved.
        reason = next(filter(None, everyone.all_gather_object(reason)))
        raise RunInterruptedError(
            f"Stopped by {reason} after step {self._progress.step}. Run the same command again to "
            "resume."
        )

    def _capture_largest(self) -> None:
        """Run the heaviest microbatch with no update, once for each that can be in flight.

        Smaller CUDA graphs can reuse a larger one's memory, but not the other way round.
        """
        progress, world, batch = self._progress, self._world, self._spec.batch
        rows = self._feed.heaviest_rows(
            progress.consumed_samples, self._total_steps - progress.step
        )
        microbatches = math.ceil(batch.global_size / (world.data.size * batch.micro_size))
        packed = self._train_step.runner.prepare_copies(
            rows, min(world.pipeline.size, microbatches)
        )
        self._train_step.measure(packed, progress.step + 1, lambda: False)
        self._awaits_capture = False

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return learning_rate(self._spec.schedule, self._train_step.peak_lr, self._progress.step)

    def next_rows(self) -> list[Row]:
        """Returns the next step's rows."""
        with self._losing_no_step():
            return self._feed.rows(self._progress)

    def step(self) -> StepResult:
        """Takes the next step."""
        progress, started = self._progress, time.perf_counter()
        if (ahead := self._feed.packed_ahead(progress)) is None:
            rows = self.next_rows()
            ahead = rows, self._feed.pack(rows)
        rows, packed = ahead

        def pack_next() -> None:
            if progress.step + 1 < self._total_steps:
                self._feed.pack_ahead(progress.consumed_samples + len(rows))

        number = progress.step + 1
        result = self._train_step.run(packed, number, self.rate, self.wants_to_stop, pack_next)
        self.count_step(result, rows, time.perf_counter() - started)
        return result

    def count_step(self, result: StepResult, rows: Sequence[Row], seconds: float) -> None:
        """Logs, judges and saves the step that has just been taken."""
        spec, progress, lr = self._spec, self._progress, self.rate
        progress.step += 1
        progress.consumed_samples += len(rows)
        progress.validation_is_due = self._validates_after(len(rows))
        self._is_saved = False
        scores = self._train_step.runner.step_scores(rows)
        line = self._log(_step_line(result, rows, lr, progress, seconds) | scores)
        self._count_skipped(result, rows)
        if result.applied:
            self._rate_watch.see_loss(result.loss)
        if progress.step == self._rate_watch.check_step:
            prompts = self._train_step.table.current_parts()
            self._rate_watch.see_check(self._validator.losses_beside_untuned(prompts, lambda: None))
        is_due = spec.checkpoint_interval and progress.step % spec.checkpoint_interval == 0
        if is_due and not progress.validation_is_due:
            self.save()
        self._call_back(lambda callback: callback.on_step(line))

    def _call_back(self, call: Callable[[Callback], object]) -> list[object]:
        """Returns what each callback gives. An error in one loses no step of a single rank."""
        try:
            return list(map(call, self._callbacks))
        except Exception:
            if self._world.everyone.size == 1:
                self.save()
            raise

    def _validate(self) -> None:
        progress = self._progress
        scores = self._scores_or_checkpoint()
        line = self._log(scores)
        progress.validations[progress.step] = with_nulls(scores)
        progress.validation_is_due = False
        self._is_saved = False
        self.save()
        self._call_back(lambda callback: callback.on_validation(line))

    def _scores_or_checkpoint(self) -> dict[str, Any]:
        """A validation's scores. A mistake of the user's that shows in it loses no step."""
        if self._validator.calls_users_function:
            self.save()  # first, since it may end the process, or fail on only some ranks
        prompts = self._train_step.table.current_parts()
        with self._losing_no_step():
            return self._validator.validate(prompts, self.stop_if_asked)

    @contextmanager
    def _losing_no_step(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            # Several ranks can save only together.
            if self._world.everyone.size == 1 or isinstance(error, RewardFailedError):
                self._is_saved &= self._progress.step > 0
                self.save()
                self._world.everyone.wait_for_first()
            if not self._is_saved:
                raise
            advice = f"Step {self._progress.step} is saved, and the same command resumes from it."
            raise UserError(f"{error} {advice}") from error.__cause__

    def save(self) -> None:
        """Writes a checkpoint, unless the last one has this very state."""
        if not self._is_saved:
            self._checkpointer.save(self._progress)
            self._is_saved = True

    def _log(self, values: Mapping[str, Any]) -> dict[str, Any]:
        line = {"step": self._progress.step, **values}
        for metrics_logger in self._loggers:
            metrics_logger.log(line)
        return copy.deepcopy(line) if self._callbacks else line  # which may change it

    def wants_to_stop(self) -> bool:
        return self._stop.reason() is not None

    def _on_any_rank(self, is_true: bool) -> bool:
        flag = torch.tensor(int(is_true), device=self._world.device)
        return bool(self._world.everyone.all_reduce_(flag))

    def _validates_after(self, rows: int) -> bool:
        progress, interval = self._progress, self._spec.validation_interval
        if isinstance(interval, int):
            is_due = progress.step % interval == 0
        else:
            samples = max(1, round(interval * self._data.sampler.rows))
            before = progress.consumed_samples - rows
            is_due = progress.consumed_samples // samples > before // samples
        return is_due and bool(self._data.validation)

    def _reason_to_finish(self) -> str | None:
        rule = self._spec.early_stopping
        if self._progress.step >= self._total_steps:
            return f"reached step {self._progress.step}"
        if rule is not None and has_stalled(self._progress.validations, rule):
            waited = counted(rule.patience, "validation")
            return f"stopped early: {rule.monitor} has not improved in {waited}"
        if self._has_callbacks and self._on_any_rank(
            any(self._call_back(lambda x: x.should_stop()))
        ):
            return f"stopped by a callback after step {self._progress.step}"
        return None

    def _count_skipped(self, result: StepResult, rows: Sequence[Row]) -> None:
        progress = self._progress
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
            key = "lr" if self._train_step.adapter_lr is None else "adapter_lr"
            fix = f"Check those rows, lower model.optim.{key}, or raise trainer.precision."
        if progress.skipped_steps == self._total_steps:
            raise DivergedError(f"{fault} So was every other, and nothing was learned. {fix}")
        if progress.skipped_in_a_row >= self._spec.max_skipped_steps:
            fault += f" That makes {progress.skipped_in_a_row} steps in a row."
            if progress.skipped_steps < progress.step:  # or else no rate has had any effect
                self._rate_watch.cut_if_allowed(fault)
            raise DivergedError(f"{fault} {fix}")
        logger.warning(fault)


def _step_line(
    result: StepResult, rows: Sequence[Row], lr: float, progress: Progress, seconds: float
) -> dict[str, Any]:
    line: dict[str, Any] = {
        "train_loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": lr,
        "consumed_samples": progress.consumed_samples,
        "tokens": sum(map(len, rows)),
        "step_seconds": seconds,
    }
    if result.loss_scale is not None:
        line["loss_scale"] = result.loss_scale
    if not result.applied:
        line["skipped_rows"] = [row.origin for row in rows]
    return line


def _origins(rows: Sequence[Row]) -> str:
    """Returns the rows' places, as in `a.jsonl, line 3, 7; b.jsonl, line 1`."""
    lines = defaultdict(list)
    for row in rows:
        file, _, line = row.origin.rpartition(" ")
        lines[file].append(line)
    return "; ".join(f"{file} {', '.join(numbers)}" for file, numbers in lines.items())
