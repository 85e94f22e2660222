"""Which of a file's fields the model reads, and why it reads none of the others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from megatron_ptune.data.question_rows import TEACHER_PROMPT
from megatron_ptune.data.records import BadRowError, plain_name
from megatron_ptune.planning.automatic.field_names import ANSWER_WORDS, is_bookkeeping, words_of
from megatron_ptune.planning.automatic.survey import MOST_ITEMS, Survey

_WORKING = frozenset({"solution", "rationale", "explanation", "reasoning"})
_OTHER_ANSWERS = ANSWER_WORDS - {"label"} | {"reference", "chosen", "rejected"}
_OPTIONS = frozenset({"choice", "option", "candidate"})
_RESERVED = ("taskname", plain_name(TEACHER_PROMPT))
_MOST_ROWS = 0.8
_CHANCE = 0.001


def choose_inputs(survey: Survey, target: str | None) -> tuple[list[str], dict[str, str]]:
    """The inputs; and the fields that are left out, each with the reason."""
    names = [name for name in survey.columns if _is_a_text(name, survey, target)]
    left_out = {x: why for x in names if (why := _why_not_by_name(x, survey, target))}
    names = [name for name in names if name not in left_out]
    if target is None:
        return names, {_list_of(name, survey): why for name, why in left_out.items()}
    longest = max(names, key=lambda name: survey.columns[name].characters, default=None)
    for name in names:
        with suppress(BadRowError):  # training names the row
            if _repeats_the_row(name, names, survey, target):
                left_out[name] = "has the answer in it"
            elif name != longest and _settles_the_label(name, survey, target):
                left_out[name] = "gives the label away"
    inputs = [name for name in names if name not in left_out]
    # A list is named once, and not by each of its items.
    return inputs, {_list_of(name, survey): why for name, why in left_out.items()}


def _is_a_text(name: str, survey: Survey, target: str | None) -> bool:
    """A cell that spells out a list or an object is read whole."""
    lineage = [*survey.ancestors(name), name]
    is_in_a_cell = any(survey.columns[outer].is_plain for outer in lineage[:-1])
    holds_the_target = target is not None and name in survey.ancestors(target)
    is_ours = target in lineage or holds_the_target or plain_name(name) in _RESERVED
    column = survey.columns[name]
    is_a_type = name.endswith("_type") and {x.upper() for x in column.values} <= {"SPEECH", "TEXT"}
    return column.is_plain and not (is_in_a_cell or is_ours or is_a_type)


def _why_not_by_name(name: str, survey: Survey, target: str | None) -> str | None:
    words = words_of(name)
    answer_words = words_of(target or "") & ANSWER_WORDS | _WORKING
    if (
        target is None or not survey.columns[target].has_labels
    ):  # a label may well be about an answer
        answer_words |= _OTHER_ANSWERS
    if is_bookkeeping(name):
        return "an identifier"
    if words & answer_words and not words & _OPTIONS:
        return "named as a part of the answer"
    if any(f"{outer}.{MOST_ITEMS}" in survey.columns for outer in survey.ancestors(name)):
        return f"a list of more than {MOST_ITEMS} items"
    return None


def _repeats_the_row(name: str, inputs: Sequence[str], survey: Survey, target: str) -> bool:
    """As Alpaca's `text` does: it has another input in it, and ends with the answer."""
    others = [x for x in inputs if x != name and not survey.columns[x].has_labels]
    if not words_of(name) & {"text", "prompt", "formatted"} or not survey.columns[target].is_plain:
        return False
    repeats = []
    for row in (x for x in survey.sample if x.has(name) and x.has(target)):
        text, answer = row.text(name), row.text(target).strip()
        has_input = any(row.has(x) and row.text(x).strip() in text for x in others)
        after_answer = text.rpartition(answer)[2].strip()
        repeats.append(has_input and answer in text and after_answer[:1] in ("", "<"))
    return bool(repeats) and fmean(repeats) >= _MOST_ROWS


def _settles_the_label(name: str, survey: Survey, target: str) -> bool:
    """Rows that agree in it nearly always have the same answer, and not by chance."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for row in (x for x in survey.sample if x.has(name) and x.has(target)):
        groups[row.text(name)][row.text(target)] += 1
    answers = sum(groups.values(), Counter[str]())
    repeats = answers.total() - len(groups)
    if not repeats:
        return False
    exceptions = sum(group.total() - max(group.values()) for group in groups.values())
    commonest = max(answers.values()) / answers.total()
    return exceptions <= 0.1 * (1 - commonest) * repeats and commonest**repeats < _CHANCE


def _list_of(name: str, survey: Survey) -> str:
    lists = (x for x in survey.ancestors(name) if survey.columns[x].kind == "list")
    return next(lists, name)
