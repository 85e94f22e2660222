"""Noticing that a learning rate is too high, from a run's own losses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_ptune.formats.storage.stored_schema import LossWindow, Progress, RateChanges
from megatron_ptune.training.plan.run_plan import RunPlan, RunRecord
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_CUT = 0.25
_MAX_CUTS = 2
_WINDOW_STEPS, _WINDOW_ROWS = 20, 256
# Near zero, a loss doubles by chance.
_DIVERGED_FACTOR, _DIVERGED_MARGIN = 2, 0.25


@dataclass
class WrongRateError(Exception):
    """A run's call to go back, and to go on with its rates times a factor."""

    cause: str
    factor: float
    last_sound_step: int
    changes: RateChanges
    """What its progress is then to say."""


class RateWatch:
    """Judges one run's losses. If the user has set a rate, it only gives a notice."""

    def __init__(self, plan: RunPlan, record: RunRecord, progress: Progress) -> None:
        self._plan, self._scales, self._progress = plan, record.scales, progress
        self._is_open = record.has_open_rates
        self._window = max(_WINDOW_STEPS, math.ceil(_WINDOW_ROWS / plan.loop.batch.global_size))

    @property
    def check_step(self) -> int:
        """A step after the usual warm-up, and soon enough to save most of the run."""
        return min(100, max(20, self._plan.loop.schedule.total_steps // 5))

    def see_loss(self, loss: float) -> None:
        """Takes a step's loss, and acts if its window's mean is far above an earlier one's."""
        if self._plan.rewards:  # that loss stays near zero, however the answers are
            return
        progress, window = self._progress, self._progress.loss_window
        total, steps, lowest = window.total + loss, window.steps + 1, window.lowest_mean
        if steps < self._window:
            progress.loss_window = LossWindow(total=total, steps=steps, lowest_mean=lowest)
            return
        mean = total / steps
        limit = math.inf if lowest is None else _DIVERGED_FACTOR * lowest + _DIVERGED_MARGIN
        # In a file's own order, harder rows may well come later.
        has_diverged = mean > limit and self._plan.data.sampler.shuffle
        is_new_level = lowest is None or mean < lowest or has_diverged
        progress.loss_window = LossWindow(lowest_mean=mean if is_new_level else lowest)
        if has_diverged:
            cause = f"By step {progress.step}, the loss has risen from {lowest:.3f} to {mean:.3f}."
            self.cut_if_allowed(cause)
            self._advise(cause)

    def see_check(self, losses: Mapping[str, tuple[float, float]]) -> None:
        """Takes each task's loss beside the untuned model's, and acts if one is above it."""
        causes = [
            f"After {self._progress.step} steps, the loss of {task!r} is {loss:.3f}: still above "
            f"the untuned model's {untuned:.3f} on the same rows."
            for task, (loss, untuned) in losses.items()
            if loss > untuned
        ]
        if not causes:
            return
        changes, total = self._progress.rate_changes, sum(loss for loss, _ in losses.values())
        # A prompt that starts far above the untuned model may only be slow.
        if changes.loss_before_cut is not None and total >= changes.loss_before_cut:
            cause = f"{causes[0]} The lower rate has done no better."
            raise WrongRateError(cause, 1 / _CUT, 0, RateChanges(is_settled=True))
        if self._may_cut:
            next_changes = RateChanges(cuts=changes.cuts + 1, loss_before_cut=total)
            raise WrongRateError(causes[0], _CUT, 0, next_changes)
        for cause in causes:
            self._advise(cause)

    def cut_if_allowed(self, cause: str) -> None:
        """Raises WrongRateError for a run that has diverged, if its rates are its own to lower."""
        progress = self._progress
        if self._may_cut:
            step = progress.step - progress.skipped_in_a_row - 2 * self._window
            raise WrongRateError(
                cause, _CUT, step, RateChanges(cuts=progress.rate_changes.cuts + 1)
            )

    @property
    def _may_cut(self) -> bool:
        plan, changes = self._plan, self._progress.rate_changes
        has_floor = plan.loop.schedule.min_lr > 0
        return self._is_open and not (has_floor or changes.is_settled) and changes.cuts < _MAX_CUTS

    def _advise(self, cause: str) -> None:
        if self._progress.rate_changes.is_settled:
            logger.warning(f"{cause} Train for longer, or try `ptune sweep`.")
            return
        lower, prompts = self._scales.rates(_CUT), self._plan.prompts
        setting = (
            f"model.optim.lr={lower['lr']:.2g} with model.optim.name={self._plan.loop.optimizer}"
        )
        if prompts.lora is not None:
            setting = f"model.optim.adapter_lr={lower.get('adapter_lr', lower['lr']):.2g}"
        logger.warning(
            f"{cause} The learning rate is the likeliest cause. Try {setting}, and --restart."
        )
