"""A run's hold on its folder, from taking the lock to recording how the run ended."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.run_folder import FolderTakenError, RunFolder, Status
from megatron_ptune.formats.storage.stored_schema import SweepRecord
from megatron_ptune.parallel.failures import Failure
from megatron_ptune.parallel.group import Group
from megatron_ptune.parallel.reporting import reporter
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.training_run import TrainingRun
from megatron_ptune.utils.cache import new_entry
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


class FolderClaim:
    """A run's hold on its folder. Every rank calls each method; only the leader must see it."""

    def __init__(self, folder: RunFolder, ranks: Group) -> None:
        self.folder, self._ranks, self._is_leader = folder, ranks, ranks.rank == 0
        self._run: TrainingRun | None = None
        # Until the folder is known to be this run's, not even a failure is written there.
        self._is_ours = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.folder.locked() if self._is_leader else nullcontext():
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                failure = Failure.of(error)
                self.record_failure(reporter().post(failure) if self._ranks.size > 1 else failure)
                raise

    def find_checkpoint(self, *, restart: bool) -> Checkpoint | None:
        """Returns the checkpoint to resume from, if any."""
        folder, checkpoint, is_empty = self.folder, None, False
        if self._is_leader:
            checkpoint = None if restart else folder.checkpoints.newest()
            if checkpoint is None and folder.archive.exists() and not restart:
                raise UserError(
                    f"{folder.path} holds a finished run, and no checkpoint to go on from. Choose "
                    "another exp_manager.explicit_log_dir, or add --restart to set it aside."
                )
            is_empty = not folder.holds_a_run
        checkpoint, self._is_ours = self._ranks.broadcast_object((checkpoint, is_empty))
        return checkpoint

    def find_sweep(self, *, restart: bool) -> SweepRecord | None:
        """Returns the sweep to go on with, if any."""
        folder, sweep, is_empty = self.folder, None, False
        if self._is_leader:
            sweep, is_empty = None if restart else folder.read_sweep(), not folder.holds_a_run
            if sweep is None and not (is_empty or restart):
                raise FolderTakenError(
                    f"{folder.path} holds a run that is no sweep. Choose another folder, or add "
                    "--restart to set it aside."
                )
        sweep, self._is_ours = self._ranks.broadcast_object((sweep, is_empty))
        return sweep

    def take(self, run: TrainingRun, job: Job, *, resumes: bool) -> None:
        """Make the first change to the folder, once nothing can refuse the run any more."""
        if self._is_leader:
            self._clear(run.checkpointer.bytes_needed(), job, resumes=resumes)
            if resumes:
                self.folder.rewind(run.progress)
            self.folder.write_config(run.record.archive.provenance)
            self.folder.write_status("running", "", run.progress.step)
        self._ranks.wait_for_first()
        self._run, self._is_ours = run, True

    def take_for_sweep(
        self, sweep: SweepRecord, runs: Collection[TrainingRun], job: Job, *, resumes: bool
    ) -> None:
        """Do what `take` does, for the runs of a sweep's candidates."""
        if self._is_leader:
            self._clear(sum(x.checkpointer.bytes_needed() for x in runs), job, resumes=resumes)
            self.folder.write_sweep(sweep)
            self.folder.write_status("running", "", 0)
            for run in runs:
                run.folder.path.mkdir(parents=True, exist_ok=True)
                run.folder.rewind(run.progress)
        self._ranks.wait_for_first()
        self._is_ours = True

    def _clear(self, needed_bytes: int, job: Job, *, resumes: bool) -> None:
        folder = self.folder
        folder.check_room(needed_bytes)
        folder.tidy()
        if folder.holds_a_run and not resumes:
            logger.warning(f"The folder's earlier run is now in {folder.set_run_aside()}.")
        self._is_ours = True
        folder.record_origins(job.inputs)
        _write_copies(job.copies)

    @property
    def _step(self) -> int:
        return 0 if self._run is None else self._run.progress.step

    def finish(self, reason: str) -> None:
        if self._is_leader:
            self.folder.write_status("finished", reason, self._step)
        self._ranks.wait_for_first()  # no rank returns before the archive is there

    def record_failure(self, cause: Failure) -> None:
        """Write the job's first cause. Every rank tries, since the leader may be the one to die."""
        if self._is_ours:
            status: Status = "interrupted" if cause.is_interruption else "failed"
            self.folder.write_last_status(status, cause.message, self._step)


def _write_copies(copies: Mapping[Path, Path]) -> None:
    for source, place in copies.items():
        with source.open("rb") as rows, new_entry(place) as file:
            shutil.copyfileobj(rows, file)
