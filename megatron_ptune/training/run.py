"""A run on one rank, from start to end: plan, build, fit, and write the results."""

from contextlib import ExitStack

from megatron_ptune.config.specs.execution import KernelChoice, Placement
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.stored_schema import Progress
from megatron_ptune.formats.storage.teacher_texts import without_texts
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.parallel.connection import connect
from megatron_ptune.parallel.watchdog import Watch, watchdog
from megatron_ptune.parallel.world import World, join_world
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.checkpointer import Checkpointer
from megatron_ptune.training.console_logger import show_scores, show_start
from megatron_ptune.training.final_archive import write_final_archive
from megatron_ptune.training.folder_claim import FolderClaim
from megatron_ptune.training.loggers import open_loggers
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.planner import plan_documents, plan_kernels, plan_run
from megatron_ptune.training.plan.resume import check_run_resumes
from megatron_ptune.training.plan.run_plan import RunPlan, RunRecord
from megatron_ptune.training.report import RunFacts, render_report
from megatron_ptune.training.snapshot import gather_shards
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.target_setup import prepare_targets
from megatron_ptune.training.teacher_setup import write_questions
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.training.trainer import Trainer
from megatron_ptune.training.validator import Validator
from megatron_ptune.training.whitening_setup import whiten_adapters
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def run_job(
    job: Job, backbone: Backbone, placement: Placement, stop: StopRequests, *, restart: bool
) -> None:
    """Plan the job and train it, as one of its ranks."""
    with watchdog().watching(placement.timeout_seconds) as watch:
        ranks = connect(placement)
        claim = FolderClaim(job.folder, ranks)
        watch.on_failure = claim.record_failure
        with claim.held():
            # Rows are tokenised before training takes a GPU, since tokenising forks.
            with watchdog().timeout_suspended():
                checkpoint = claim.find_checkpoint(restart=restart)
            documents = plan_documents(job, backbone, checkpoint)
            kernels = plan_kernels(job, checkpoint)
            written_rows = write_questions(
                documents, job, kernels, placement, ranks, resumes=checkpoint is not None
            )
            with watchdog().timeout_suspended():
                plan = plan_run(job, backbone, placement, checkpoint, written_rows)
                plan.backbone.fetch_weights()
                if plan.prompts.external_widths:
                    plan.external_encoder.fetch_weights()
            ranks.require_same(plan.digests | {"the test data": plan.data.test.summary()})
            closing = _run_plan(job, plan, checkpoint, claim, stop, watch)
    logger.info(closing)


def _run_plan(
    job: Job,
    plan: RunPlan,
    checkpoint: Checkpoint | None,
    claim: FolderClaim,
    stop: StopRequests,
    watch: Watch,
) -> str:
    """Train, and return the closing lines: why the run is finished, and how each task stands."""
    world, folder = join_world(plan.placement), claim.folder
    train_step, record = _build(plan, world, checkpoint)
    checkpointer = Checkpointer(folder, plan.output.checkpoints, record, train_step)
    progress = Progress() if checkpoint is None else checkpointer.restore(checkpoint)
    as_given = plan.data.training + plan.data.validation + plan.data.test
    model = train_step.runner.model
    data, targets = prepare_targets(plan, model, record.archive.backbone.fingerprint)
    if checkpoint is None:  # a checkpoint has the whitening
        whiten_adapters(train_step, plan.prompts.tasks, data.training)

    stop.defer()
    watch.outlives_launcher = True
    resumes = checkpoint is not None
    claim.take(progress, record, checkpointer, job.inputs, job.copies, resumes=resumes)
    if world.is_leader and any(targets.written_rows(as_given)):
        folder.write_rows(folder.teacher_answers, targets.written_rows(as_given))
    show_start(plan, record.kernels, train_step)
    if resumes:
        logger.info(f"resuming after step {progress.step}")
    validator = Validator(plan, data, model)
    with ExitStack() as stack:
        loggers = []
        if world.is_leader:
            # A dashboard may be another's.
            settings = without_texts(record.public_config)
            loggers = stack.enter_context(open_loggers(plan, settings, folder, progress.step))
        stack.enter_context(watch.ending_on_error())  # a dashboard may be slow to close
        trainer = Trainer(
            plan.loop,
            data,
            train_step,
            progress=progress,
            checkpointer=checkpointer,
            validator=validator,
            loggers=loggers,
            stop=stop,
        )
        reason = trainer.fit()
        tasks, shards = checkpointer.final_tasks(progress), gather_shards(train_step)
        if shards is not None:
            write_final_archive(folder, plan, record, tasks, shards)

    prompts = {name: task.prompt for name, task in tasks.items() if task.arrays}
    outcome = validator.conclude(prompts, trainer.stop_if_asked)
    if outcome.test is not None:
        show_scores("test", outcome.test)
    if world.is_leader:
        facts = RunFacts(world.device.type, record.kernels.precision, train_step.peak_lr)
        folder.write_scores(outcome.test, [x.as_json() for x in outcome.standings])
        folder.write_report(render_report(plan, facts, folder.read_metrics(), outcome))
    claim.finish(reason)
    # Validation rows have chosen the checkpoint, so test rows have the last word.
    closing = {x.task: str(x) for x in outcome.standings if x.task in prompts}
    lines = [*closing.values(), *(x.summary for x in outcome.distilled.values())]
    return "\n".join([f"{reason}; wrote {folder.archive} and report.html", *lines])


def _build(plan: RunPlan, world: World, resumed: Checkpoint | None) -> tuple[TrainStep, RunRecord]:
    if resumed is None:
        return build_train_step(plan, world)
    earlier = KernelChoice(resumed.state.precision, resumed.state.matmul)
    train_step, record = build_train_step(plan, world, earlier)
    check_run_resumes(resumed, plan, record)
    return train_step, record
