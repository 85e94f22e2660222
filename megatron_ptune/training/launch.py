"""Starting a job: in this process, or in ranks that it starts."""

import tempfile
from pathlib import Path

from megatron_ptune.formats.storage.run_folder import FolderTakenError
from megatron_ptune.parallel.environment import needs_ranks_started
from megatron_ptune.parallel.signals import handling_stop_signals
from megatron_ptune.parallel.turns import api_lock
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.planner import open_job
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.sweep.candidates import listed_overrides
from megatron_ptune.utils.errors import PtuneError, RunInterruptedError, UserError
from megatron_ptune.utils.logs import is_first_rank


def launch(job: Job, *, restart: bool) -> Path:
    """Run a job to its end, and return its archive's path."""
    stop, folder = StopRequests(job.max_seconds), job.folder
    # A mistake that reaches us from started ranks has been recorded, or left alone, by them.
    recorded: tuple[type[PtuneError], ...] = (FolderTakenError,)
    try:
        with handling_stop_signals(stop.receive):
            with api_lock():
                backbone, placement = open_job(job)
            # These imports take seconds, so they wait until the checks have passed.
            if needs_ranks_started(placement.layout):
                recorded += (UserError,)
                _train_in_local_ranks(job, placement.layout.world_size, restart)
            else:
                with api_lock():
                    from megatron_ptune.training.run import run_job

                    run_job(job, backbone, placement, stop, restart=restart or not job.may_resume)
    except PtuneError as error:
        if is_first_rank() and not isinstance(error, recorded):
            was_stopped = isinstance(error, RunInterruptedError)
            folder.correct_status("interrupted" if was_stopped else "failed", str(error))
        raise
    return folder.archive


def _train_in_local_ranks(job: Job, ranks: int, restart: bool) -> None:
    from megatron_ptune.parallel.launcher import run_local_ranks

    if job.metric is not None or job.callbacks:
        raise UserError(
            "A function or a callback cannot reach ranks that trainer.devices starts. Run your "
            "script with torchrun."
        )
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        file.write(job.config_for_ranks)
        file.flush()
        arguments = ["--config", file.name, *(["--restart"] if restart else [])]
        if job.varied is None:
            run_local_ranks(ranks, ["train", *arguments])
        else:
            run_local_ranks(ranks, ["sweep", *arguments, *listed_overrides(job, file.name)])
