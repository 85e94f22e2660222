"""A run's hold on its folder, from taking the lock to recording how the run ended."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from megatron_ptune.parallel.failures import first_failure
from megatron_ptune.parallel.world import World
from megatron_ptune.planning.run_record import RunRecord
from megatron_ptune.storage.checkpoint import Checkpoint
from megatron_ptune.storage.run_folder import RunFolder, Status
from megatron_ptune.storage.stored_schema import Progress
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.utils.errors import RunInterruptedError, UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


class FolderClaim:
    """Every rank calls each method. Only the leader needs to see the folder."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        self._folder, self._world = folder, world
        self._progress = Progress()
        # Until the folder is known to be this run's, not even a failure is written there.
        self._is_ours = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._folder.locked() if self._world.is_leader else nullcontext():
            try:
                yield
            except Exception as error:
                self._record_failure(error)
                raise

    def find_checkpoint(self, *, restart: bool) -> Checkpoint | None:
        """The one to resume from."""
        folder, checkpoint, is_empty = self._folder, None, False
        if self._world.is_leader:
            checkpoint = None if restart else folder.checkpoints.newest()
            if checkpoint is None and folder.archive.exists() and not restart:
                raise UserError(
                    f"{folder.path} holds a finished run, and no checkpoint to go on from. Choose "
                    "another exp_manager.explicit_log_dir, or add --restart to set it aside."
                )
            is_empty = not folder.holds_a_run
        checkpoint, self._is_ours = self._world.everyone.broadcast_object((checkpoint, is_empty))
        return checkpoint

    def take(
        self, progress: Progress, record: RunRecord, checkpointer: Checkpointer, *, resumes: bool
    ) -> None:
        """The first change to the folder, once nothing can refuse the run any more."""
        folder = self._folder
        if self._world.is_leader:
            folder.check_room(checkpointer.bytes_needed())
            if resumes:
                folder.checkpoints.set_damaged_aside()
                folder.rewind_metrics(progress)
            elif folder.holds_a_run:
                logger.warning(f"The folder's earlier run is now in {folder.set_run_aside()}.")
            self._is_ours = True
            folder.write_config(record.archive.provenance)
            folder.write_status("running", "", progress.step)
        self._world.everyone.wait_for_first()
        self._progress, self._is_ours = progress, True

    def finish(self, reason: str) -> None:
        if self._world.is_leader:
            self._folder.write_status("finished", reason, self._progress.step)
        self._world.everyone.wait_for_first()  # no rank returns before the archive is there

    def _record_failure(self, error: Exception) -> None:
        """Every rank tries, with the job's first cause, since the leader may be the one to die."""
        if not self._is_ours:
            return
        cause = first_failure(error)
        was_stopped = cause.exit_status == RunInterruptedError.exit_status
        with suppress(UserError):  # a full disk must not hide the cause
            status: Status = "interrupted" if was_stopped else "failed"
            self._folder.write_status(status, cause.message, self._progress.step)
