"""Learning from a reward: GRPO, on groups of answers that the task samples for each row.

The loss is TRL's default. Each group serves one update, so it needs no clipping and no reference.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from megatron_ptune.config.inference import CONSTRAINTS
from megatron_ptune.config.section import Integer, Name, Positive, Section, SettingError
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.question_rows import (
    ANSWER_TOKENS,
    REWARD_FUNCTION,
    ChatQuestionEncoder,
    QuestionEncoder,
)
from megatron_ptune.data.row_storage import NO_ANSWER
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.tasks.objective import OBJECTIVES, FirstPass
from megatron_ptune.tasks.objectives.feedback import FeedbackObjective, continuation_tokens
from megatron_ptune.tasks.objectives.generation import GenerationObjective
from megatron_ptune.utils.errors import UserError, counted

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

SAMPLING_BOUNDS = {*CONSTRAINTS, "end_strings", "min_tokens_to_generate"}
"""The options of decoding that hold in training too, which samples at a temperature of 1."""

_LEAST_DEVIATION = 1e-4
_CHOICE_TOKENS = 16


class RewardOptions(Section):
    """What judges an answer, and how many answers each row gets."""

    reward_function: Name | None = None
    reward_timeout: Annotated[Positive, Field(le=86_400)] = 60.0
    answers_per_row: Annotated[Integer, Field(ge=2, le=1024)] = 8


class RewardObjective(FeedbackObjective):
    """Makes the better of its own answers to a row likelier."""

    options = RewardOptions
    code_options = (REWARD_FUNCTION,)
    free_options = (REWARD_FUNCTION, "reward_timeout")
    row_encoder = QuestionEncoder
    conversation_encoder = ChatQuestionEncoder
    learns_answers = False
    samples_answers = True

    def complete(self, task: TaskConfig) -> TaskConfig:
        name = task.options[REWARD_FUNCTION]
        if name not in (None, *self.metrics) and ":" not in name:
            metrics = ", ".join(self.metrics)
            raise SettingError(REWARD_FUNCTION, f"should be FILE.py:NAME, or one of: {metrics}")
        if ":" not in (name or "") and not (task.answer_field or task.messages_field):
            raise SettingError(
                REWARD_FUNCTION, "give it as FILE.py:NAME, or give an answer_field to compare with"
            )
        return super().complete(task)

    def answer_length(self, rows: Examples) -> int:
        """Leave room to work an answer out, however short the given ones are."""
        return max(super().answer_length(rows), ANSWER_TOKENS)

    def check_rows(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> None:
        """Raise UserError for a row without an answer, unless there is a function to call."""
        name, unanswered = reward_name(task), rows.where(rows.column("answer_hash") == NO_ANSWER)
        if not unanswered or names_a_function(name):
            return
        fix = f"the reward {name} compares with one. Add it, or give a {REWARD_FUNCTION}"
        fix = _name_again(name) if name.startswith(":") else fix
        raise UserError(f"{unanswered[0].row.origin} has no answer, and {fix}.")

    def added_targets(self, task: TaskSpec, rows: Examples) -> NDArray[np.int64]:
        answers, given = task.options["answers_per_row"], rows.column("answer_tokens")
        most = task.tokens_to_generate or 0
        if task.choices:
            answers, most = min(answers, len(task.choices)), min(most, _CHOICE_TOKENS)
        return np.asarray((answers * most - given.astype(np.int64)).clip(min=0))

    def target_settings(self, task: TaskSpec) -> dict[str, Any]:
        bounds = task.decoding.model_dump(mode="json", include=SAMPLING_BOUNDS)
        settings = {f"model.inference.{key}": value for key, value in bounds.items()}
        settings["model.data.max_seq_length"] = task.row_format.max_seq_length
        settings[REWARD_FUNCTION] = reward_name(task).rpartition(":")[2]
        return {f"{key}, for {task.name!r},": value for key, value in settings.items()}

    def preview(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> list[str | Row]:
        answers = counted(task.options["answers_per_row"], "answer")
        bound = (
            "among its choices" if task.choices else f"of at most {task.tokens_to_generate} tokens"
        )
        return [f"\nFor each row it samples {answers} {bound}, which {reward_name(task)} judges."]

    def has_gradient(self, row: Row) -> bool:
        return len({continuation.reward for continuation in row.continuations}) > 1

    def step_scores(self, rows: Sequence[Row]) -> dict[str, float]:
        answers = [continuation for row in rows for continuation in row.continuations]
        draws = [x.draws for x in answers]
        return {
            "train_reward": fmean([x.reward for x in answers], draws),
            "train_answer_tokens": fmean([len(x.ids) for x in answers], draws),
            "equal_groups": fmean(not self.has_gradient(row) for row in rows),
        }

    def sequences(self, row: Row) -> list[InputSequence]:
        """Return a row's sampled answers. Before it has any, that is its own, or its input."""
        if row.continuations:
            return super().sequences(row)
        if row.has_answer:
            return GenerationObjective.sequences(self, row)
        last = np.array([row.answer_start - 1])
        return [InputSequence(row.task, row.encoder_ids, row.decoder_ids, last)]

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        by_answer = np.concatenate([_summed_advantages(row) for row in outputs.rows])
        weights = np.repeat(by_answer, np.concatenate(outputs.counts)).astype(np.float32)
        losses = outputs.token_losses(continuation_tokens(outputs))
        # The ratio to the policy that sampled is 1, and has the log-probability's gradient.
        ratios = 1 - (losses - losses.detach())
        return -(outputs.to_device(weights) * ratios).sum()

    def divisor(self, rows: Iterable[Row]) -> int:
        return sum(x.draws * len(x.ids) for row in rows for x in row.continuations)

    def why_unmeasured(self, task: TaskSpec) -> str | None:
        if (name := reward_name(task)).startswith(":"):
            return f"{task.name!r} is scored on its rows' answers alone, since {_name_again(name)}."
        return None

    def own_scores(self, task: TaskSpec) -> tuple[str, ...]:
        return ("reward",)


def reward_name(task: TaskSpec) -> str:
    """Return the task's function, or the metric that stands in for one."""
    is_exact = task.choices or task.template.answer_pattern
    usual = task.validation_metric or ("accuracy" if is_exact else "token_f1")
    return str(task.options[REWARD_FUNCTION] or usual)


def names_a_function(reward: str) -> bool:
    """Return whether a reward is a user's function with its place, which an archive lacks."""
    return bool(reward.rpartition(":")[0])


def _name_again(stored: str) -> str:
    setting = f"model.task_templates.0.{REWARD_FUNCTION}=FILE.py{stored}"
    return f"an archive runs no code. Name the reward again, with {setting}"


def _summed_advantages(row: Row) -> NDArray[np.float64]:
    """Return each continuation's advantage within its group, times how often it was drawn."""
    rewards = np.array([x.reward for x in row.continuations])
    draws = np.array([x.draws for x in row.continuations])
    group = rewards.repeat(draws)
    return np.asarray(draws * (rewards - group.mean()) / (group.std(ddof=1) + _LEAST_DEVIATION))


OBJECTIVES.register("reward", RewardObjective())
