"""A run on one rank, from start to end: plan, build, fit, and write the results."""

from collections.abc import Sequence
from contextlib import ExitStack

from megatron_ptune.config.specs.execution import Placement
from megatron_ptune.formats.storage.private_texts import without_texts
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.parallel.connection import connect
from megatron_ptune.parallel.watchdog import Watch, watchdog
from megatron_ptune.training.adapter_strength import weakened_adapters
from megatron_ptune.training.callbacks import Callback
from megatron_ptune.training.console_logger import show_scores, show_start
from megatron_ptune.training.final_archive import write_final_archive
from megatron_ptune.training.final_scores import FinalScorer
from megatron_ptune.training.folder_claim import FolderClaim
from megatron_ptune.training.loggers import open_loggers
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.rate_watch import WrongRateError
from megatron_ptune.training.report import RunFacts, render_report
from megatron_ptune.training.run_setup import RunSetup
from megatron_ptune.training.snapshot import gather_shards
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.sweep.rounds import Sweep
from megatron_ptune.training.trainer import Trainer
from megatron_ptune.training.training_run import TrainingRun
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def run_job(
    job: Job, backbone: Backbone, placement: Placement, stop: StopRequests, *, restart: bool
) -> None:
    """Plan the job and train it, or its sweep's winner, as one of its ranks."""
    with watchdog().watching(placement.timeout_seconds) as watch:
        ranks = connect(placement)
        claim, setup = FolderClaim(job.folder, ranks), RunSetup(backbone, placement, ranks)
        watch.on_failure = claim.record_failure
        with claim.held():
            if job.varied is not None:
                job, restart = Sweep(job, setup, claim, stop, watch).winner(restart=restart), False
            run = _start(job, setup, claim, stop, watch, restart=restart)
            trainer, reason = _fit(run, job.callbacks, stop, watch)
            closing = _conclude(run, trainer)
            claim.finish(reason)
    logger.info("\n".join([f"{reason}; wrote {run.folder.archive} and report.html", *closing]))


def _start(
    job: Job,
    setup: RunSetup,
    claim: FolderClaim,
    stop: StopRequests,
    watch: Watch,
    *,
    restart: bool,
) -> TrainingRun:
    with watchdog().timeout_suspended():
        checkpoint = claim.find_checkpoint(restart=restart)
    plan, folder = setup.plan(job, checkpoint), claim.folder
    run = TrainingRun(plan, setup.load(plan, checkpoint), folder, checkpoint)
    stop.defer()
    watch.outlives_launcher = True
    claim.take(run, job, resumes=checkpoint is not None)
    as_given = plan.data.training + plan.data.validation + plan.data.test
    if run.world.is_leader and any(run.targets.written_rows(as_given)):
        folder.write_rows(folder.written_answers, run.targets.written_rows(as_given))
    show_start(plan, run.record.kernels, run.step)
    if checkpoint is not None:
        logger.info(f"resuming after step {run.progress.step}")
    return run


def _fit(
    run: TrainingRun, callbacks: Sequence[Callback], stop: StopRequests, watch: Watch
) -> tuple[Trainer, str]:
    """Train to the end, and return the last loop and why it has finished."""
    while True:
        with ExitStack() as stack:
            loggers = []
            if run.world.is_leader:
                settings = without_texts(run.record.public_config)  # a dashboard may be another's
                opened = open_loggers(run.plan, settings, run.folder, run.progress.step)
                loggers = stack.enter_context(opened)
            stack.enter_context(watch.ending_on_error())  # a dashboard may be slow to close
            trainer = run.trainer(stop, loggers, callbacks)
            try:
                return trainer, trainer.fit()
            except WrongRateError as call:
                run.go_back(call)
        if run.world.is_leader:
            run.folder.write_config(run.record.archive.provenance)


def _conclude(run: TrainingRun, trainer: Trainer) -> list[str]:
    """Write the archive, the scores and the report, and return how each task stands."""
    plan, folder = run.plan, run.folder
    tasks, shards = run.checkpointer.final_tasks(run.progress), gather_shards(run.step)
    scorer = FinalScorer(plan, run.data, run.validator, tasks, trainer.stop_if_asked)
    tasks = scorer.calibrated()
    if shards is not None:  # now, since a user's metric may yet fail
        write_final_archive(folder, plan, run.record, tasks, shards)
    if weakened := weakened_adapters(run, tasks, trainer.stop_if_asked):
        scorer.use_arrays_of(weakened)
        if shards is not None:
            write_final_archive(folder, plan, run.record, tasks | weakened, shards)
    outcome = scorer.scores()
    if outcome.test is not None:
        show_scores("test", outcome.test)
    if run.world.is_leader:
        facts = RunFacts(run.world.device.type, run.record.kernels.precision, run.step.peak_lr)
        folder.write_scores(outcome.test, [x.as_json() for x in outcome.standings])
        lines, sweep = folder.read_metrics(), folder.read_sweep()
        folder.write_report(render_report(plan, facts, lines, outcome, sweep))
    closing = [x.summary for x in outcome.distilled.values()]
    for comparison in (outcome.last_word(name) for name, task in tasks.items() if task.arrays):
        if comparison is not None and comparison.standing is not None:
            closing.append(str(comparison.standing))
            closing += [comparison.movement] if comparison.samples else []
            closing += [comparison.regressions.summary] if comparison.regressions else []
    return closing
