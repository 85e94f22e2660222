"""A run on one rank, from taking its folder to recording how it ended."""

import logging
from contextlib import ExitStack, suppress

from megatron_ptune.backbones.backbone import Backbone, open_backbone
from megatron_ptune.config.schema import Config
from megatron_ptune.parallel.failures import first_failure
from megatron_ptune.parallel.world import World, choose_device, join_world
from megatron_ptune.planning.ineffective import settings_without_effect
from megatron_ptune.planning.resume import check_same_run
from megatron_ptune.planning.run_plan import plan_run
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.checkpoint import Checkpoint
from megatron_ptune.storage.run_folder import RunFolder, Status
from megatron_ptune.training.assembly import assemble_tuner
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.dashboards import open_dashboards
from megatron_ptune.training.progress import show_start
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.trainer import Loop
from megatron_ptune.utils.errors import RunInterruptedError, UserError

logger = logging.getLogger(__name__)


class Run:
    def __init__(self, config: Config, backbone: Backbone, restored: Archive | None) -> None:
        self._config, self._backbone, self._restored = config, backbone, restored
        self._folder = RunFolder(config.run_folder)
        self._keeper: Checkpointer | None = None
        # Until the folder is known to be this run's, not even a failure is written there.
        self._owns_folder = False

    def execute(self, stop: StopRequests, *, restart: bool) -> None:
        config, trainer = self._config, self._config.trainer
        for sentence in settings_without_effect(config, self._backbone.architecture.has_encoder):
            logger.warning(sentence)
        device = choose_device(trainer.accelerator)
        world = join_world(self._backbone.layout, device, trainer.timeout)
        with ExitStack() as held:
            if world.is_leader:
                held.enter_context(self._folder.locked())
            try:
                self._train(world, stop, restart or not config.exp_manager.resume_if_exists)
            except Exception as error:
                self._record_failure(error)
                raise

    def _train(self, world: World, stop: StopRequests, restart: bool) -> None:
        config, folder = self._config, self._folder
        found = self._look_in_folder(restart) if world.is_leader else (None, False)
        checkpoint, self._owns_folder = world.everyone.broadcast_object(found)
        if checkpoint is not None:
            checkpoint.state.backbone.pin(config.model)
            if config.model.language_model_revision not in (None, self._backbone.folder.revision):
                self._backbone = open_backbone(config)
        plan = plan_run(config, self._backbone, self._restored, checkpoint)
        if checkpoint is not None:
            check_same_run(checkpoint, config, plan.digests)
        tuner, backbone = assemble_tuner(plan, world, checkpoint)
        keeper = Checkpointer(plan, tuner, backbone, world, folder)
        if checkpoint is not None:
            check_same_run(checkpoint, config, plan.digests, backbone.fingerprint)
            keeper.resume(checkpoint)

        stop.defer()
        if world.is_leader:
            self._take_folder(keeper, resumes=checkpoint is not None)
        self._keeper, self._owns_folder = keeper, world.everyone.broadcast_object(True)
        show_start(plan, tuner, keeper.progress.step if checkpoint else None)
        loop = Loop(plan, tuner, keeper, world, stop)
        with ExitStack() as held:
            if world.is_leader:
                dashboards = open_dashboards(config, folder, keeper.progress.step)
                keeper.log_elsewhere = held.enter_context(dashboards)
            reason = loop.run()
            keeper.write_archive()
        if plan.test:
            loop.test()
        loop.report()
        if world.is_leader:
            self._write_status("finished", reason)
        world.everyone.broadcast_object(None)  # no rank returns before the archive is there
        logger.info(f"{reason}; wrote {folder.archive} and report.html")

    def _look_in_folder(self, restart: bool) -> tuple[Checkpoint | None, bool]:
        """The checkpoint to resume from, and whether the folder is free of any earlier run."""
        folder = self._folder
        checkpoint = None if restart else folder.checkpoints.newest()
        if checkpoint is None and folder.archive.exists() and not restart:
            raise UserError(
                f"{folder.path} holds a finished run, and no checkpoint to go on from. Choose "
                "another exp_manager.explicit_log_dir, or add --restart to set it aside."
            )
        return checkpoint, not folder.holds_a_run

    def _take_folder(self, keeper: Checkpointer, *, resumes: bool) -> None:
        folder = self._folder
        folder.check_room(keeper.bytes_needed())
        if resumes:
            folder.checkpoints.set_damaged_aside()
            folder.rewind_metrics(keeper.progress)
        elif folder.holds_a_run:
            logger.warning(f"The folder's earlier run is now in {folder.set_run_aside()}.")
        self._owns_folder = True
        folder.write_config(self._config)
        folder.write_status("running", "", keeper.progress.step)

    def _record_failure(self, error: Exception) -> None:
        """Every rank tries, with the job's first cause, since the leader may be the one to die."""
        if self._owns_folder:
            cause = first_failure(error)
            stopped = cause.exit_status == RunInterruptedError.exit_status
            with suppress(UserError):  # a full disk must not hide the cause
                self._write_status("interrupted" if stopped else "failed", cause.message)

    def _write_status(self, status: Status, reason: str) -> None:
        self._folder.write_status(status, reason, self._keeper.progress.step if self._keeper else 0)
