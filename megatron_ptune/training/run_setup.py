"""Planning a launch's runs, and loading the one backbone that they train on."""

from megatron_ptune.config.specs.execution import KernelChoice, Placement
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.parallel.group import Group
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.build import TrainingBackbone, load_for_training
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.planner import plan_documents, plan_kernels, plan_run
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.teacher_setup import write_questions


class RunSetup:
    """Every rank calls each method. Plan first, since tokenising forks and loading takes a GPU."""

    def __init__(self, backbone: Backbone, placement: Placement, ranks: Group) -> None:
        self._backbone, self._placement, self.ranks = backbone, placement, ranks
        self._loaded: TrainingBackbone | None = None

    def plan(self, job: Job, resumed: Checkpoint | None) -> RunPlan:
        """Returns a job's plan, which is the same on all ranks."""
        backbone, placement = self._backbone, self._placement
        documents, kernels = plan_documents(job, backbone, resumed), plan_kernels(job, resumed)
        written_rows = write_questions(
            documents, job, kernels, placement, self.ranks, resumes=resumed is not None
        )
        with watchdog().timeout_suspended():
            plan = plan_run(job, backbone, placement, resumed, written_rows)
            plan.backbone.fetch_weights()
            if plan.prompts.external_widths:
                plan.external_encoder.fetch_weights()
        others = {"the test data": plan.data.test.summary()}
        others["the metric"] = "the usual" if plan.metric_function is None else "a function"
        self.ranks.require_same(plan.digests | others)
        return plan

    def load(self, plan: RunPlan, resumed: Checkpoint | None) -> TrainingBackbone:
        """Returns the backbone, which the first call loads."""
        if self._loaded is None:
            state = None if resumed is None else resumed.state
            earlier = None if state is None else KernelChoice(state.precision, state.matmul)
            self._loaded = load_for_training(plan, join_world(plan.placement), earlier)
        return self._loaded
