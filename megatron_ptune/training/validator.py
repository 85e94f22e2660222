"""Scoring every validation row exactly once, overall and by task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.records import BadRowError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.inference.evaluation.scoring import (
    Scored,
    grouped,
    mean_loss,
    score_examples,
)
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.inference.evaluation.teacher_scores import (
    losses_beside_no_prompt,
)
from megatron_ptune.model.prompts.parts import Parts, local_parts
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.tasks.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.training.live_predictor import LivePredictor, as_prompted
from megatron_ptune.training.plan.run_plan import RunData, RunPlan
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.spreading import spread
from megatron_ptune.utils.text_files import with_nulls

logger = get_logger(__name__)

_Callback = Callable[[], None]

_ROWS_CHECKED = 32


class Validator:
    """Scores a run's prompts with one predictor, whose KV cache takes memory only meanwhile.

    Prompts are given as this rank's parts, on its device. `between_batches` is called on all ranks
    together, and may raise to break off.
    """

    def __init__(self, plan: RunPlan, data: RunData, model: PromptedStage) -> None:
        self._model, self._backbone, self._tokenizer = model, plan.backbone, plan.tokenizer
        self._data, self._batch = data, plan.validation_batch
        self.live, self._rewards = LivePredictor(plan, model), plan.rewards
        self._with_attachments = plan.prompts.external_widths.keys()
        self.tasks = {name: _seeded(x, plan.prompts.seed) for name, x in plan.prompts.tasks.items()}
        self.scorer = Scorer(self.tasks.values(), plan.metric_function)

    @property
    def calls_users_function(self) -> bool:
        return self.scorer.custom is not None

    def validate(self, prompts: Parts, between_batches: _Callback) -> dict[str, Any]:
        """Return `val_loss`, `val_rows` and `val_<metric>`, overall and under `tasks`."""
        scored = self._validated(self._data.validation, prompts, between_batches)
        by_task = grouped(scored, lambda example: example.row.task)
        return self.summary(scored) | {"tasks": {t: self.summary(x) for t, x in by_task.items()}}

    def of_task(
        self, name: str, parts: Mapping[str, Tensor], between_batches: _Callback
    ) -> dict[str, Any]:
        """Return what `validate` would give under `tasks` for one of them."""
        rows = self._data.validation.of(name)
        return self.summary(self._validated(rows, {name: parts}, between_batches))

    def monitored(self, monitor: str, prompts: Parts, between_batches: _Callback) -> dict[str, Any]:
        """Return the loss and the monitored score, with None for what is not finite."""
        if monitor != "val_loss":
            return with_nulls(self.validate(prompts, between_batches))
        scored = self.score(self._data.validation, prompts, [], between_batches)
        return with_nulls({"val_loss": mean_loss(scored)})

    def losses_beside_untuned(
        self, prompts: Parts, between_batches: _Callback
    ) -> dict[str, tuple[float, float]]:
        """Return each task's loss on a few rows with its prompt and without, where it has both."""
        losses: dict[str, tuple[float, float]] = {}
        for name, task in self.tasks.items():
            if OBJECTIVES[task.objective].learns_from_feedback:  # a few rows show too little
                continue
            if OBJECTIVES[task.objective].baselines:  # only validation rows have them
                sample = spread(self._data.validation.of(name), _ROWS_CHECKED)
                losses |= losses_beside_no_prompt(self.score(sample, prompts, [], between_batches))
                continue
            sample = spread(self._data.training.of(name), _ROWS_CHECKED)
            if bare := self.without_prompt(task, sample):
                ours = self.score(sample, prompts, [], between_batches)
                theirs = self.score(bare, {}, [], between_batches)
                losses[name] = mean_loss(ours), mean_loss(theirs)
        return losses

    def without_prompt(self, task: TaskSpec, examples: list[Example]) -> list[Example]:
        """Return the rows as the bare backbone reads them, or none if it could not answer."""
        if OBJECTIVES[task.objective].has_head or task.name in self._with_attachments:
            return []  # there is no answer without the trained module
        return self.encoded_for(task.untuned(), examples, "untuned")

    def encoded_for(self, task: TaskSpec, examples: list[Example], how: str) -> list[Example]:
        """Return the rows as another form of their task reads them, or none if it cannot."""
        if OBJECTIVES[task.objective].baselines:
            return []  # its rows bring their own baselines
        architecture, answer_field = self._backbone.architecture, task.template.answer_field
        encoder = row_encoder_for(task, self._tokenizer, architecture)
        try:
            bare = [replace(x, row=encoder.encode(x.with_answer(answer_field))) for x in examples]
            for example in bare:
                encoder.encode_input(example.record)
        except BadRowError as problem:  # it is empty without its prompt, or too long for a choice
            logger.warning(f"{task.name!r} cannot be scored {how}: a row {problem}")
            return []
        return bare

    def score(
        self,
        examples: Sequence[Example],
        prompts: Parts,
        decoded: Iterable[TaskSpec],
        between_batches: _Callback,
        *,
        beside_teacher: bool = True,
    ) -> list[Scored]:
        """Return the rows' losses, and the predictions of the `decoded` tasks, as given there."""
        if not examples:
            return []
        decoded = [*(x for x in self.tasks.values() if x.name in self._rewards), *decoded]
        builders = {
            x.name: RequestBuilder(as_prompted(x, prompts), {}, self._backbone, self._tokenizer)
            for x in decoded
        }
        tasks = list((self.tasks | {x.name: x for x in decoded}).values())
        with self.live.with_prompts(tasks, prompts) as predictor:
            return score_examples(
                predictor,
                examples,
                builders,
                EngineLimits.of(tasks[0].decoding),
                self._batch,
                lambda _: between_batches(),
                self._rewards,
                beside_teacher=beside_teacher,
            )

    def parts_of(self, prompt: Prompt) -> Mapping[str, Tensor]:
        """Return this rank's parts of a whole prompt."""
        return local_parts(prompt, self._model.stage)

    def summary(self, scored: Sequence[Scored]) -> dict[str, Any]:
        return self.scorer.validation_summary(scored, self._tokenizer)

    def _validated(
        self, examples: Sequence[Example], prompts: Parts, between_batches: _Callback
    ) -> list[Scored]:
        decoded = [x for x in self.tasks.values() if self.scorer.custom or _needs_decoding(x)]
        return self.score(examples, prompts, decoded, between_batches, beside_teacher=False)


def _needs_decoding(task: TaskSpec) -> bool:
    """Return whether its scores need decoding. Greedy exact match follows from the loss's pass."""
    is_exact = task.template.answer_format == "text" and task.template.answer_pattern is None
    follows = is_exact and OBJECTIVES[task.objective].learns_answers
    return bool(task.validation_metric or task.choices) or not follows


def _seeded(task: TaskSpec, seed: int) -> TaskSpec:
    """Return the task with a seed, so that a resumed run samples what an unbroken one would."""
    if task.decoding.seed is not None:
        return task
    return replace(task, decoding=task.decoding.with_values({"seed": seed}))
