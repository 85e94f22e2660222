"""Checks of a task's answers as a whole: their spelling, and labels that are nearly alike."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from megatron_ptune.config.specs.label_sets import are_labels
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.records import BadRowError, Problems
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.tasks.answers import few_answers, last_match
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import UserError, counted, first_few
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.prefixes import common_start

logger = get_logger(__name__)

_MAX_LABELS = 2000
_GROUPS_SHOWN = 5
_CONTEXT = 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_CLASS_NUMBER = re.compile(r"-?[0-9]{1,3}(\.0)?")


def check_spelling(task: TaskSpec, rows: Examples, tokenizer: Tokenizer, *, allow: bool) -> None:
    """Refuses answers that the backbone could never write, or with `allow` warns of them."""
    if not OBJECTIVES[task.objective].generates:
        return
    if task.choices:  # a choice is given back as typed, so it need only differ from the others
        origins = {x.answer: f" ({x.row.origin})" for x in rows.distinct_answers()[0]}
        fault = _choices_with_equal_tokens(task, tokenizer, origins)
    else:
        fault = _unspellable_answers(task, rows, tokenizer)
        _warn_of_respelt_answers(task, rows, tokenizer)
    if fault and allow:
        logger.warning(fault)
    elif fault:
        raise UserError(f"{fault} To train anyway, set model.data.allow_unknown_answers=true.")


def warn_of_equal_choices(task: TaskSpec, tokenizer: Tokenizer) -> None:
    """Warn of a stored task's choices that have the same tokens."""
    if not OBJECTIVES[task.objective].generates:
        return
    if fault := _choices_with_equal_tokens(task, tokenizer, origins={}):
        logger.warning(fault)


def warn_of_slips(task: TaskSpec, rows: Examples) -> None:
    """Warn of labels that are numbers, and of answers that lack the `answer_pattern`."""
    _warn_of_numbered_labels(task, rows)
    _warn_of_answers_without_pattern(task, rows)


def check_labels_differ(
    task: TaskSpec, rows: Examples, *, lists_choices: bool, may_refuse: bool
) -> None:
    """Refuses classes that differ only in case or Unicode form, unless the task names both.

    Punctuation may well tell two apart, as in C and C#, so such labels are only pointed out.
    """
    template, (distinct, counts) = task.template, rows.distinct_answers()
    is_free_text = not task.choices and len(distinct) > _MAX_LABELS
    if is_free_text or lists_choices or template.label_map:
        return
    totals, origins = Counter[str](), dict[str, str]()
    for example, count in zip(distinct, counts.tolist(), strict=True):
        for label in OBJECTIVES[task.objective].labels_in(example.answer or ""):
            totals[label] += count
            origins.setdefault(label, example.row.origin)

    def described(groups: list[list[str]], difference: str) -> str:
        lines = (
            " and ".join(f"{_visible(x)} ({totals[x]:,}, first in {origins[x]})" for x in labels)
            for labels in groups[:_GROUPS_SHOWN]
        )
        return (
            f"{task.name!r} has labels that differ only in {difference} "
            f"({counted(len(groups), 'group')}):" + "".join(f"\n  {line}" for line in lines)
        )

    has_plain_answers = template.answer_field is not None and template.answer_format == "text"
    classes = len(set(map(_folded, totals)))
    has_classes = bool(task.choices) or (has_plain_answers and are_labels(classes, len(rows)))
    fix = "Correct the rows"
    if template.answer_field is not None:
        fix += ", or give every spelling its class's name in the task's label_map"
    fix += ". If they are different classes, list the task's choices."
    if may_refuse and has_classes and (twins := _groups(totals, _folded)):
        raise UserError(f"{described(twins, 'case or Unicode form')}\n{fix}")
    are_few = len(set(map(_plain, totals))) <= max(len(rows) // 2, _GROUPS_SHOWN)
    if (task.choices or are_few) and (alike := _groups(totals, _plain)):
        problem = described(alike, "case, punctuation or Unicode form")
        logger.warning(f"{problem}\nThey count as different answers. {fix}")


def _warn_of_numbered_labels(task: TaskSpec, rows: Examples) -> None:
    if not (rows and _CLASS_NUMBER.fullmatch(rows[0].answer or "")):
        return
    labels = task.choices or few_answers(rows)
    are_numbers = len(labels) > 1 and all(map(_CLASS_NUMBER.fullmatch, labels))
    if are_numbers and OBJECTIVES[task.objective].generates and not task.template.label_map:
        logger.warning(
            f"The answers of {task.name!r} are numbers ({first_few(labels)}). If they stand for "
            "classes, name those in the task's label_map, as in {0: world, 1: sports}: on AG News, "
            "numbers scored 15 points below names."
        )


def _warn_of_answers_without_pattern(task: TaskSpec, rows: Examples) -> None:
    if task.template.answer_pattern is None:
        return
    tried = rows.distinct_answers()[0][:_MAX_LABELS]
    if misses := [x.row.origin for x in tried if not last_match(x.answer or "", task.template)]:
        logger.warning(
            f"The answer_pattern of {task.name!r} is not in some answers, which are then compared "
            f"whole: {first_few(misses)}."
        )


def _unspellable_answers(task: TaskSpec, rows: Examples, tokenizer: Tokenizer) -> str | None:
    problems, unknown = Problems(), tokenizer.unknown_id
    if unknown is None:
        return None
    for example in rows.where(rows.column("unknown_tokens") > 0):
        answer = example.answer or ""
        if unknown in tokenizer.encode(answer):
            spelt = tokenizer.spell(tokenizer.encode(answer))
            start = max(0, spelt.find(tokenizer.spell([unknown])) - _CONTEXT)
            fault = BadRowError(f"the answer becomes {spelt[start : start + 3 * _CONTEXT]!r}")
            problems.add(example.row.origin, fault)
    if not problems.count:
        return None
    return (
        f"The backbone's vocabulary cannot spell {counted(problems.count, 'answer')} of "
        f"{task.name!r}, so it could never write them:\n{problems}\nRespell them, or take another "
        "backbone. If they are labels, set the task's choices: auto."
    )


def _warn_of_respelt_answers(task: TaskSpec, rows: Examples, tokenizer: Tokenizer) -> None:
    """Warn if the tokenizer folds line breaks, case or Unicode forms in the commonest answers."""
    for example in rows.distinct_answers()[0][:_MAX_LABELS]:
        answer = example.answer or ""
        ids = tokenizer.encode(answer)
        written = tokenizer.decode(ids).strip()
        if written != answer and tokenizer.unknown_id not in ids:
            alike = len(common_start(answer, written))
            start = max(0, alike - _CONTEXT)
            before, after = (_visible(x[start : start + 3 * _CONTEXT]) for x in (answer, written))
            logger.warning(
                f"The tokenizer changes some answers of {task.name!r}, so the backbone cannot "
                f"write them exactly. {example.row.origin}: {before} becomes {after}."
            )
            return


def _choices_with_equal_tokens(
    task: TaskSpec, tokenizer: Tokenizer, origins: Mapping[str | None, str]
) -> str | None:
    groups = _groups(task.choices, lambda choice: tuple(tokenizer.encode(choice)))
    if not groups:
        return None
    lines = [
        " and ".join(f"{_visible(choice)}{origins.get(choice, '')}" for choice in choices)
        for choices in groups[:_GROUPS_SHOWN]
    ]
    return (
        f"Some choices of {task.name!r} have the same tokens, so the backbone cannot tell them "
        "apart:\n" + "\n".join(lines) + "\nRespell them, or take another backbone."
    )


def _visible(label: str) -> str:
    """The label in quotes, and escaped if two forms of one letter would look the same."""
    return repr(label) if unicodedata.is_normalized("NFC", label) else ascii(label)


def _groups(labels: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """The groups of several labels that have the same key."""
    groups = defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _folded(label: str) -> str:
    """The label in one case and one Unicode form, without invisible characters."""
    text = unicodedata.normalize("NFKC", label).casefold()
    return "".join(x for x in text if unicodedata.category(x) != "Cf")


def _plain(label: str) -> str:
    """The label without punctuation, unless it is a number or has nothing else."""
    text = _folded(label)
    if _NUMBER.fullmatch(text):
        return text
    kept = [x for x in text if not (x.isspace() or unicodedata.category(x).startswith("P"))]
    return "".join(kept) or text
