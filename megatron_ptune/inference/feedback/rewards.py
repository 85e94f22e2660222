"""The rewards of a task's answers: from the user's function, or from one of our metrics."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.inference.evaluation.call_metrics import CALL_ACCURACY
from megatron_ptune.inference.evaluation.intervals import score_of
from megatron_ptune.inference.evaluation.scoring import Scored
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.inference.feedback.reward_process import RewardError, RewardProcess
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.objectives.reward import names_a_function, reward_name
from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_ptune.parallel.group import Group


class RewardFailedError(UserError):
    """A reward function's failure. All ranks raise it together, so they can still save."""


class Rewards:
    """Judges the answers of those tasks that learn from a reward, if it can be computed."""

    def __init__(self, tasks: Iterable[TaskSpec]) -> None:
        """Raises UserError if a function cannot be loaded."""
        self._tasks = {
            task.name: task
            for task in tasks
            if OBJECTIVES[task.objective].samples_answers and not reward_name(task).startswith(":")
        }
        self._scorer = Scorer(self._tasks.values())
        self._functions = {
            name: RewardProcess(
                reward_name(task), f"{REWARD_FUNCTION} of {name!r}", task.options["reward_timeout"]
            )
            for name, task in self._tasks.items()
            if names_a_function(reward_name(task))
        }

    def __contains__(self, task: str) -> bool:
        return task in self._tasks

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def of(self, answers: Sequence[Scored], ranks: "Group") -> list[float]:
        """Returns each answer's reward. The ranks share the work, and so agree on the result."""
        own, failure = [], None
        with watchdog().timeout_suspended():  # a function has a limit of its own
            try:
                own = list(map(self._reward, ranks.dealt(answers)))
            except UserError as error:
                failure = str(error)
        if first := next(filter(None, ranks.all_gather_object(failure)), None):
            raise RewardFailedError(first)
        return ranks.gather_dealt(own)

    def _reward(self, answer: Scored) -> float:
        example, text = answer.example, answer.sample or ""
        task = self._tasks[example.row.task]
        name = reward_name(task)
        if task.name not in self._functions:
            is_measurable = name != CALL_ACCURACY or answer.calls is not None
            measure = self._scorer.measure(name if is_measurable else "accuracy", [answer])
            return score_of(measure) if measure(slice(1)) else 0.0
        try:
            return self._functions[task.name](text, example.fields)
        except RewardError as error:
            raise UserError(
                f"{example.row.origin}: the reward function {name} {error} on the answer "
                f"{text[:80]!r}. Make it give a number for any text."
            ) from None


def reads_rows(tasks: Iterable[TaskSpec]) -> bool:
    """Returns whether any task's reward is a function, which is given the whole row."""
    sampling = (task for task in tasks if OBJECTIVES[task.objective].samples_answers)
    return any(names_a_function(reward_name(task)) for task in sampling)
