"""The settings of a task that follow from its answers. Each function takes that task's rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from megatron_ptune.config.specs.hyperparameters import PromptInit
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template_syntax import Text
from megatron_ptune.data.examples import Examples
from megatron_ptune.tasks.answers import check_choices, few_answers
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_MAX_CHOICES = 1000
_MAX_INIT_WORDS = 200


def with_choices(
    task: TaskSpec, training: Examples, *, auto: bool, known: Sequence[str] = ()
) -> TaskSpec:
    """Fill in `choices: auto`, or check that listed choices cover the training answers.

    `known` are those that the task has had before, which `auto` keeps.
    """
    objective = OBJECTIVES[task.objective]
    if auto:
        answers = [example.answer or "" for example in training.distinct_answers()[0]]
        labels = {label for answer in answers for label in objective.labels_in(answer)}
        if known:
            _notice_changes(task.name, known, labels)
        labels |= {*known}
        if not 0 < len(labels) <= _MAX_CHOICES:
            fix = "List the choices" + ("" if objective.has_head else ", or leave the setting out")
            raise UserError(
                f"The task {task.name!r} has {len(labels):,} different training answers, and "
                f"choices: auto takes 1 to {_MAX_CHOICES:,}. {fix}."
            )
        task = replace(task, choices=(*known, *sorted(labels - {*known})))
    elif task.choices:
        check_choices(task, training)
    for sentence in objective.warnings(task):
        logger.warning(sentence)
    return task


def _notice_changes(task: str, known: Sequence[str], labels: set[str]) -> None:
    if new := sorted(labels.difference(known)):
        logger.info(f"new labels of {task}: {first_few(new)}")
    if absent := [label for label in known if label not in labels]:
        logger.warning(
            f"No row of {task!r} has {first_few(list(map(repr, absent)))}, which it may forget. "
            "Train on some of the earlier rows too."
        )


def with_answer_length(task: TaskSpec, examples: Examples, least: int = 0) -> TaskSpec:
    """Return the task with its objective's default for `tokens_to_generate`."""
    usual = max(least, OBJECTIVES[task.objective].answer_length(examples))
    return replace(task, tokens_to_generate=task.tokens_to_generate or usual or None)


def automatic_init(task: TaskSpec, training: Examples) -> PromptInit:
    """Return the start of the method `auto`: the words that the prompt has to produce, if few."""
    template = task.template
    answers = few_answers(training)
    if not (answers and template.has_answer and OBJECTIVES[task.objective].answers_are_words):
        return PromptInit("vocab")
    frequencies = Counter(word for answer in answers for word in answer.split())
    words = [word for word, _ in frequencies.most_common(_MAX_INIT_WORDS)]
    if not template.is_chat:
        words += " ".join(part.text for part in template.parts if isinstance(part, Text)).split()
    # Each word after a space, as it stands in running text.
    return PromptInit("text", " ".join(["", *words]))
