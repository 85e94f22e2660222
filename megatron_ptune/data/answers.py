"""Settings of a task that follow from its answers."""

import logging
from collections import Counter

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.specs.template import Text
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)

_MOST_CHOICES = 1000
_FEW_ANSWERS = 200
_MOST_START_WORDS = 200


def settle_choices(model: ModelConfig, training: Examples) -> None:
    """Fill in `choices: auto`, and check that listed choices cover the training answers."""
    for task in (task for task in model.new_templates if task.choices):
        own = training.of(task.taskname)
        if task.choices == "auto":
            answers = (example.answer or "" for example in own.distinct_answers()[0])
            labels = {label for answer in answers for label in task.labels_in(answer)}
            if not 0 < len(labels) <= _MOST_CHOICES:
                raise UserError(
                    f"The task {task.taskname!r} has {len(labels):,} different training "
                    f"answers, and choices: auto takes 1 to {_MOST_CHOICES:,}. List the choices"
                    + ("." if task.has_head else ", or leave the setting out.")
                )
            task.choices = sorted(labels)
        else:
            check_choices(task, own)
        if task.objective == "token-classification" and "O" not in task.choice_list:
            logger.warning(
                f"{task.taskname!r} has no tag O, so entity_f1 counts every word as part of an "
                "entity. If some are outside, tag them O."
            )


def check_choices(task: TaskConfig, examples: Examples) -> None:
    allowed = set(task.choice_list)
    for example in examples.distinct_answers()[0]:
        for label in task.labels_in(example.answer or ""):
            if label not in allowed:
                raise UserError(
                    f"{example.row.origin}: the answer {label!r} is not among the choices of "
                    f"{task.taskname!r}. Correct it, or train with it among the choices."
                )


def settle_starts(model: ModelConfig, training: Examples) -> None:
    """A prompt that starts from the words it has to produce has less to learn."""
    starts = model.prompt_tuning
    for number, task in enumerate(model.new_templates if model.starts_from_words else ()):
        if starts.new_prompt_init_methods[number] != "auto":
            continue
        distinct, counts = training.of(task.taskname).distinct_answers()
        has_words = task.answer_field and task.objective in ("generation", "classification")
        if not has_words or len(distinct) > min(_FEW_ANSWERS, counts.sum() // 2):
            starts.new_prompt_init_methods[number] = "vocab"
            continue
        answers = sorted(example.answer or "" for example in distinct)
        words = Counter(word for answer in answers for word in answer.split())
        texts = [] if task.is_chat else [p.text for p in task.parts if isinstance(p, Text)]
        chosen = [word for word, _ in words.most_common(_MOST_START_WORDS)]
        starts.new_prompt_init_methods[number] = "text"
        # Each word after a space, as it stands in running text.
        starts.new_prompt_init_text[number] = " ".join(["", *chosen, *" ".join(texts).split()])


def settle_lengths(model: ModelConfig, examples: Examples) -> None:
    """By default, a task may write half as much again as its longest answer."""
    for task in model.task_templates:
        longest = int(examples.of(task.taskname).column("answer_tokens").max(initial=0))
        task.tokens_to_generate = task.tokens_to_generate or 3 * longest // 2 or None
