"""A sweep's rounds: its candidates train side by side, and the worse half is dropped at each."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.run_folder import FolderTakenError, RunFolder
from megatron_ptune.formats.storage.stored_schema import CandidateRecord, SweepRecord
from megatron_ptune.inference.feedback.rewards import RewardFailedError
from megatron_ptune.parallel.watchdog import Watch
from megatron_ptune.training.build import build_on
from megatron_ptune.training.folder_claim import FolderClaim
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.rate_watch import WrongRateError
from megatron_ptune.training.run_setup import RunSetup
from megatron_ptune.training.selection import cost_of
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.training.sweep.candidates import (
    check_jobs_can_share,
    check_plans_can_share,
    combinations,
    rates_around,
)
from megatron_ptune.training.sweep.joint_step import measure_together, passes
from megatron_ptune.training.training_run import TrainingRun
from megatron_ptune.utils.errors import DivergedError, RunInterruptedError
from megatron_ptune.utils.logs import each_message_once, get_logger
from megatron_ptune.utils.progress_bar import ProgressBar

logger = get_logger(__name__)


class _Candidate:
    """A run in a sweep, whose failure is its own."""

    def __init__(self, record: CandidateRecord, run: TrainingRun, stop: StopRequests) -> None:
        self.record, self.run, self._stop = record, run, stop
        self.name = " ".join(record.overrides)
        self.has_diverged = self._is_finished = False
        self._open_loop()

    def _open_loop(self) -> None:
        loggers = [self.run.folder] if self.run.world.is_leader else []
        self.trainer = self.run.trainer(self._stop, loggers, ())

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Goes back or gives up, as the run would by itself."""
        try:
            yield
        except WrongRateError as call:
            call.cause = f"{self.name}: {call.cause}"
            self.run.go_back(call)
            self._open_loop()
        except DivergedError as error:
            logger.warning(f"{self.name} is out: {error}")
            self.has_diverged = True

    def last_step(self, share: float) -> int:
        return math.ceil(share * self.run.plan.loop.schedule.total_steps)

    def is_short_of(self, share: float) -> bool:
        """Runs any validation that is due, and returns whether it has more of this share to do."""
        if not (self.has_diverged or self._is_finished):
            with self.guarded():
                self._is_finished = self.trainer.catch_up() is not None
        is_over = self.has_diverged or self._is_finished
        return not is_over and self.run.progress.step < self.last_step(share)

    def save(self) -> None:
        if not self.has_diverged:
            with self.guarded():
                self.trainer.save()

    def score(self) -> tuple[float, float]:
        """Notes its score, and returns its cost and its loss, which breaks a tie."""
        run, rule, cost = self.run, self.run.plan.output.checkpoints, None
        if not self.has_diverged:
            prompts = run.step.table.current_parts()
            scores = run.validator.monitored(rule.monitor, prompts, self.trainer.stop_if_asked)
            cost = cost_of(scores, rule)
        score = None if cost is None else scores[rule.monitor]
        self.record.scores = [*self.record.scores, (run.progress.step, score)]
        return (math.inf, math.inf) if cost is None else (cost, scores["val_loss"])


class Sweep:
    """Finds the best of a job's candidates. Every rank runs it, and all take the same turns."""

    def __init__(
        self, job: Job, setup: RunSetup, claim: FolderClaim, stop: StopRequests, watch: Watch
    ) -> None:
        self._job, self._setup, self._claim, self._folder = job, setup, claim, claim.folder
        self._stop, self._watch, self._is_leader = stop, watch, setup.ranks.rank == 0
        self._varied = {key: tuple(values) for key, values in (job.varied or {}).items()}

    def winner(self, *, restart: bool) -> Job:
        """Returns the best candidate's job, whose checkpoint is then the folder's own."""
        earlier = self._claim.find_sweep(restart=restart)
        if earlier is not None and earlier.varied != self._varied:
            raise FolderTakenError(
                f"{self._folder.path} holds a sweep of other values. Undo the change to resume it, "
                "choose another folder, or add --restart to set it aside."
            )
        with each_message_once():
            record, candidates = earlier or self._new_record(), []
            if len(record.remaining) > 1:
                candidates = self._start(record, resumes=earlier is not None)
        self._play(record, candidates)
        ((number, winner),) = record.remaining.items()
        if self._is_leader:
            self._folder.adopt(number)
        logger.info(f"the winner is {' '.join(winner.overrides)}")
        return self._job.with_overrides(winner.overrides)

    def _new_record(self) -> SweepRecord:
        job = self._job
        if self._varied:
            overrides = combinations(self._varied)
        else:  # the usual rates follow from the weights
            plan = self._setup.plan(job, None)
            check_plans_can_share([plan])
            overrides = rates_around(build_on(self._setup.load(plan, None), plan)[1].scales)
        candidates = [CandidateRecord(overrides=x) for x in overrides]
        monitor = job.config.exp_manager.checkpoint_callback_params.monitor
        return SweepRecord(varied=self._varied, monitor=monitor, candidates=candidates)

    def _start(self, record: SweepRecord, *, resumes: bool) -> list[_Candidate]:
        jobs = [self._job.with_overrides(x.overrides) for x in record.remaining.values()]
        check_jobs_can_share(jobs)
        folders = list(map(self._folder.candidate, record.remaining))
        checkpoints = [self._newest(folder) if resumes else None for folder in folders]
        plans = list(map(self._setup.plan, jobs, checkpoints))
        check_plans_can_share(plans)
        loaded = self._setup.load(plans[0], next(filter(None, checkpoints), None))
        # Each candidate's graphs would hold memory of their own.
        loaded = replace(loaded, model=replace(loaded.model, recorder=None))
        starts = zip(plans, folders, checkpoints, strict=True)
        runs = [TrainingRun(plan, loaded, folder, resumed) for plan, folder, resumed in starts]
        self._stop.defer()
        self._watch.outlives_launcher = True
        self._claim.take_for_sweep(record, runs, self._job, resumes=resumes)
        pairs = zip(record.remaining.values(), runs, strict=True)
        return [_Candidate(*pair, self._stop) for pair in pairs]

    def _newest(self, folder: RunFolder) -> Checkpoint | None:
        checkpoint = folder.checkpoints.newest() if self._is_leader else None
        return self._setup.ranks.broadcast_object(checkpoint)

    def _play(self, record: SweepRecord, candidates: list[_Candidate]) -> None:
        """With n halvings to go, a round ends at 1 / 2**n of each run."""
        while len(candidates) > 1:
            share = 0.5 ** math.ceil(math.log2(len(candidates)))
            try:
                _train_to(share, candidates)
                for candidate in candidates:
                    candidate.save()
                costs = {candidate: candidate.score() for candidate in candidates}
            except (RunInterruptedError, RewardFailedError):
                for candidate in candidates:
                    candidate.save()
                self._setup.ranks.wait_for_first()
                raise
            ranked = sorted(candidates, key=costs.__getitem__)
            better = ranked[: math.ceil(len(ranked) / 2)]
            candidates = [x for x in candidates if x in better and costs[x][0] < math.inf]
            if not candidates:
                raise DivergedError("Every candidate has diverged. Try lower rates, and --restart.")
            self._note(record, ranked, candidates)

    def _note(
        self, record: SweepRecord, ranked: Sequence[_Candidate], kept: Sequence[_Candidate]
    ) -> None:
        for candidate in ranked:
            own = candidate.record
            (step, score), own.is_out = own.scores[-1], candidate not in kept
            shown = "diverged" if score is None else f"{record.monitor} {score:.4f}"
            logger.info(f"  {candidate.name}: {shown} at step {step}{', out' * own.is_out}")
            if own.is_out and self._is_leader:
                lines = candidate.run.folder.read_metrics()
                own.losses = [(x["step"], x["train_loss"]) for x in lines if x.get("train_loss")]
        if self._is_leader:
            self._folder.write_sweep(record)


def _train_to(share: float, candidates: Sequence[_Candidate]) -> None:
    by_run = {candidate.run: candidate for candidate in candidates}
    steps, first = max(x.last_step(share) for x in candidates), candidates[0]
    logger.info(f"training {len(candidates)} candidates to step {steps}")
    first.trainer.stop_if_asked()
    with ProgressBar("step", steps) as bar:
        while behind := [x.run for x in candidates if x.is_short_of(share)]:
            started = time.perf_counter()
            stops = [_step([by_run[run] for run in runs]) for runs in passes(behind)]
            step, every = min(x.progress.step for x in behind), first.run.plan.output.steps_per_line
            bar.show(step, "", time.perf_counter() - started, deserves_a_line=step % every == 0)
            if any(stops):
                next((x for x in candidates if not x.has_diverged), first).trainer.stop_if_asked()


def _step(candidates: Sequence[_Candidate]) -> bool:
    """Takes a step of each, and returns whether a rank wants to stop."""
    runs, started = [candidate.run for candidate in candidates], time.perf_counter()
    batches = [candidate.trainer.next_rows() for candidate in candidates]
    results = measure_together(runs, batches, candidates[0].trainer.wants_to_stop())
    seconds = (time.perf_counter() - started) / len(runs)
    for candidate, rows, result in zip(candidates, batches, results, strict=True):
        with candidate.guarded():
            if result.applied or len(runs) == 1:
                candidate.run.step.update(result, candidate.trainer.rate)
                candidate.trainer.count_step(result, rows, seconds)
            else:  # the overflow may be another's
                candidate.trainer.step()
    return results[0].a_rank_wants_to_stop
