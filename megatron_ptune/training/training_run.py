"""One plan in training on a loaded backbone: its state, and going back to another rate."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.formats.storage.stored_schema import Progress
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.training.build import TrainingBackbone, build_on
from megatron_ptune.training.callbacks import Callback
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.loggers import MetricsLogger
from megatron_ptune.training.plan.resume import check_run_resumes
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.rate_watch import RateWatch, WrongRateError
from megatron_ptune.training.rollouts import Rollouts
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.target_setup import prepare_targets
from megatron_ptune.training.trainer import Trainer
from megatron_ptune.training.validator import Validator
from megatron_ptune.training.whitening_setup import whiten_adapters
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


class TrainingRun:
    """A run that is ready for its next step. Making one changes nothing in its folder."""

    def __init__(
        self, plan: RunPlan, loaded: TrainingBackbone, folder: RunFolder, resumed: Checkpoint | None
    ) -> None:
        self.plan, self.folder, self.world, self._loaded = plan, folder, loaded.model.world, loaded
        self._build(None)
        if resumed is not None:
            check_run_resumes(resumed, plan, self.record)
        self.data, self.targets = prepare_targets(plan, loaded.model, loaded.record.fingerprint)
        self.validator = Validator(plan, self.data, loaded.model)
        self.progress = self._start_from(resumed)

    def trainer(
        self, stop: StopRequests, loggers: Sequence[MetricsLogger], callbacks: Sequence[Callback]
    ) -> Trainer:
        """Returns the loop, which serves until the run goes back."""
        return Trainer(
            self.plan.loop,
            self.data,
            self.step,
            progress=self.progress,
            checkpointer=self.checkpointer,
            validator=self.validator,
            rate_watch=RateWatch(self.plan, self.record, self.progress),
            rollouts=Rollouts(self.plan, self.validator.live) if self.plan.rewards else None,
            loggers=loggers,
            callbacks=callbacks,
            stop=stop,
        )

    def go_back(self, call: WrongRateError) -> None:
        """Returns to the last sound checkpoint, or else to the start, with other rates."""
        store, scales, checkpoint = self.folder.checkpoints, self.record.scales, None
        if self.world.is_leader:
            checkpoint = store.latest_until(call.last_sound_step)
        checkpoint = self.world.everyone.broadcast_object(checkpoint)
        changed = replace(scales, **scales.rates(call.factor))
        hyperparameters = replace(self.plan.hyperparameters, scales=changed)
        self.plan = replace(self.plan, hyperparameters=hyperparameters)
        self._build(self.step.runner)
        self.progress = self._start_from(checkpoint)
        self.progress.rate_changes, step = call.changes, self.progress.step
        logger.warning(
            f"{call.cause} Going back to {f'step {step}' if step else 'the start'}, with a rate of "
            f"{changed.lr:g} in place of {scales.lr:g}."
        )
        if self.world.is_leader:
            store.keep_only(range(step + 1))
            self.folder.rewind(self.progress)
        self.checkpointer.save(self.progress)  # so that a resumed run has the new rates

    def _build(self, runner: BatchRunner | None) -> None:
        self.step, self.record = build_on(self._loaded, self.plan, runner)
        rule = self.plan.output.checkpoints
        self.checkpointer = Checkpointer(self.folder, rule, self.record, self.step)

    def _start_from(self, checkpoint: Checkpoint | None) -> Progress:
        if checkpoint is not None:  # which has the whitening
            return self.checkpointer.restore(checkpoint)
        whiten_adapters(self.step, self.plan.prompts.tasks, self.data.training)
        return Progress()
