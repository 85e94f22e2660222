"""One call of `evaluate`: its rows are checked before the weights load, and then scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import load_examples
from megatron_ptune.data.main_fields import check_labelled_files
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.inference.evaluation.scoring import Scored, count_truncated, score_examples
from megatron_ptune.inference.feedback.rewards import Rewards, reads_rows
from megatron_ptune.inference.loading.model_plan import ModelPlan
from megatron_ptune.inference.predict.router import RequestRouter
from megatron_ptune.tasks.checks.rows import check_spelling
from megatron_ptune.tasks.objective import OBJECTIVES, mean_row_length, row_encoder_for
from megatron_ptune.tasks.resolve.from_answers import with_answer_length
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.progress_bar import RowProgress

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor

logger = get_logger(__name__)


class EvaluationJob:
    """The checked rows of some labelled files. `router_for` gives tasks the call's options."""

    def __init__(
        self,
        plan: ModelPlan,
        sources: Sequence[FileSource],
        router_for: Callable[[Mapping[str, TaskSpec]], RequestRouter],
        *,
        keep_fields: bool = False,
    ) -> None:
        self._plan = plan
        keep_fields |= reads_rows(plan.tasks.values())
        self._examples = examples = labelled_rows(plan, sources, keep_fields=keep_fields)
        self._rewards = Rewards(plan.tasks.values())
        tasks = {name: with_answer_length(x, examples.of(name)) for name, x in plan.tasks.items()}
        router = router_for(tasks)
        self._tasks, self._limits = tasks, router.limits
        self._builders = {name: router.builder(name) for name in tasks}
        _check_rows(plan, examples, self._builders)
        layout, mean_length = plan.placement.layout, mean_row_length(tasks.values(), examples)
        rows = router.limits.max_sequences * layout.data
        self._batch = BatchSizes.of(layout, rows, mean_length)

    def score(self, predictor: "Predictor", fingerprint: str | None) -> list[Scored]:
        """Returns each row's loss and prediction. All ranks call it together."""
        predictor.world.everyone.require_same({"the data": self._examples.summary()})
        examples = self._with_targets(predictor, fingerprint)
        with RowProgress(len(examples), passes=2) as progress:
            scored = score_examples(
                predictor,
                examples,
                self._builders,
                self._limits,
                self._batch,
                progress.advance,
                self._rewards,
            )
        if cut := count_truncated(scored):
            rows_cut = f"{cut:,} of {counted(len(scored), 'row')}"
            logger.warning(f"Cut to fit model.data.max_seq_length: {rows_cut}.")
        return scored

    def _with_targets(self, predictor: "Predictor", fingerprint: str | None) -> Examples:
        from megatron_ptune.inference.target_writer import LoadedBackbone  # these need torch
        from megatron_ptune.inference.targets import Targets

        plan = self._plan
        loaded = LoadedBackbone(
            predictor.model,
            plan.backbone,
            fingerprint,
            plan.tokenizer,
            plan.token_cache.folder,
            plan.kernels.kv_cache_tokens,
        )
        tasks = [replace(x, decoding=self._builders[n].options) for n, x in self._tasks.items()]
        targets = Targets(tasks, loaded)
        targets.prepare("test", self._examples, self._batch)
        return self._examples.completed_by(targets.complete)


def labelled_rows(
    plan: ModelPlan, sources: Sequence[FileSource], *, keep_fields: bool = False
) -> Examples:
    """Return the rows of these files, checked against the loaded tasks."""
    if not plan.tasks:
        raise UserError("A bare backbone has no task to evaluate. Load an archive.")
    encoders = {
        name: row_encoder_for(spec, plan.tokenizer, plan.backbone.architecture)
        for name, spec in plan.tasks.items()
    }
    examples = load_examples(
        sources, encoders, plan.tasks, plan.token_cache, keep_fields=keep_fields
    )
    examples = examples.without_earlier_turns()
    for name, task in plan.tasks.items():
        check_labelled_files(task, examples.of(name))
        if name not in plan.speech_tasks and examples.of(name).total("external_tokens"):
            raise UserError(f"{name!r} has rows with speech, but has not been tuned on any.")
    for name, task in plan.tasks.items():
        objective, architecture = OBJECTIVES[task.objective], plan.backbone.architecture
        objective.check_rows(task, examples.of(name), plan.tokenizer, architecture)
    return examples


def _check_rows(
    plan: ModelPlan, examples: Examples, builders: Mapping[str, RequestBuilder]
) -> None:
    """Raise UserError for rows that cannot be scored, and warn of scores that will mislead."""
    for name, task in plan.tasks.items():
        objective, rows = OBJECTIVES[task.objective], examples.of(name)
        objective.check_scorable(builders[name].encoder, rows)
        if rows and (reason := objective.why_unmeasured(task)):
            logger.warning(reason)
        if not task.choices:
            check_spelling(task, rows, plan.tokenizer, allow=True)
