"""Which of a file's fields the model reads, and why it reads none of the others."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from megatron_ptune.data.bad_answers import is_rejected_side
from megatron_ptune.data.question_rows import TEACHER_PROMPT
from megatron_ptune.data.records import plain_name
from megatron_ptune.training.auto.contents import Contents, find_options
from megatron_ptune.training.auto.field_names import IDENTIFIERS, words_of
from megatron_ptune.training.auto.survey import MAX_ITEMS, Survey
from megatron_ptune.training.auto.suspicions import Examiner, Suspicion, bookkeeping
from megatron_ptune.utils.errors import UserError, first_few

_RESERVED = ("taskname", plain_name(TEACHER_PROMPT))
_TYPES = {"SPEECH", "TEXT"}
_MAX_FIELDS, _MAX_ATTRIBUTES = 100, 3
_FIELDS_SHOWN = 20
_TOO_LONG = f"is a list of more than {MAX_ITEMS} items, which a template cannot hold"
_HOW = "Name them with --inputs (in Python, inputs=)"


def named_inputs(survey: Survey, target: str | None, given: Sequence[str]) -> list[str]:
    """Returns the fields that the user has named. A list or an object stands for its parts."""
    readable, names = _readable(survey, target), []
    for name in given:
        parts = [x for x in readable if x == name or name in survey.ancestors(x)]
        if target is not None and target in (name, *survey.ancestors(name)):
            raise UserError(f"{name!r} cannot be both an input and the target. Name another.")
        if any(_is_in_long_list(x, survey) for x in parts if x != name):
            raise UserError(f"the input {name!r} {_TOO_LONG}. Join them into one text.")
        if not parts and not survey.columns[name].is_plain:
            raise UserError(f"the input {name!r} has no text in it. Name another.")
        names += parts or [name]
    return list(dict.fromkeys(names))


def choose_inputs(
    survey: Survey, target: str | None, aside: Set[str] = frozenset()
) -> tuple[list[str], dict[str, str]]:
    """Returns the fields to read, and the others with the reason for each, but for those `aside`.

    Raises a UserError that asks for them, if there is a doubt.
    """
    readable = [x for x in _readable(survey, target) if not aside & {x, *survey.ancestors(x)}]
    if len(readable) > _MAX_FIELDS:
        listed = first_few(survey.outermost, _FIELDS_SHOWN)
        raise UserError(f"which of its many fields is the model to read? {_HOW}: {listed}.")
    fields = [Contents(name, survey) for name in readable]
    options = [] if target is None else find_options(survey, readable, target)
    examiner = None if target is None else Examiner(Contents(target, survey), fields, options)
    suspects = _without_losing_the_text(fields, _suspects(examiner, fields))
    suspects |= _codes_that_may_be_content(fields, suspects)
    unsuspected = [x for x in fields if x.name not in (*suspects, *options)]
    suspects |= _attributes_together(examiner, unsuspected)
    kept = [x.name for x in fields if x.name not in suspects]
    for name in kept:
        if lacking := [x for x in survey.files if x not in survey.columns[name].files]:
            suspects[name] = Suspicion(f"is in no row of {first_few(lacking)}", False)
    if doubts := {name: x.reason for name, x in suspects.items() if not x.is_sure}:
        raise _question(survey, readable, [x for x in kept if x not in doubts], doubts)
    return kept, _by_list(survey, {name: x.reason for name, x in suspects.items()}, kept)


def _readable(survey: Survey, target: str | None) -> list[str]:
    """Returns the paths that a template could hold. A cell that spells out a list is read whole."""
    readable = []
    for name, column in survey.columns.items():
        outer = survey.ancestors(name)
        is_in_a_cell = any(survey.columns[x].is_plain for x in outer)
        is_target = target is not None and target in (*outer, name)
        holds_target = target is not None and name in survey.ancestors(target)
        is_a_type = name.endswith("_type") and {x.upper() for x in column.values} <= _TYPES
        is_ours = is_target or holds_target or is_a_type or plain_name(name) in _RESERVED
        is_rejected = is_rejected_side(name, survey.outermost)
        if column.is_plain and not (is_in_a_cell or is_ours or is_rejected):
            readable.append(name)
    return readable


def _suspects(examiner: Examiner | None, fields: list[Contents]) -> dict[str, Suspicion]:
    if examiner is None:
        found = {x.name: bookkeeping(x, is_classified=False) for x in fields}
    else:
        found = {x.name: examiner.suspicion(x) for x in fields}
        # Votes or scores give the label away together, though some tell little alone.
        numbers = [x.name for x in fields if x.is_number and x.name not in examiner.options]
        leaks = (found[name] for name in numbers)
        if any(x is not None and x.is_sure and x.is_leak for x in leaks):
            fellow = Suspicion("is a number beside others that give the answer away", True)
            found |= {x: fellow for x in numbers if not ((why := found[x]) and why.is_sure)}
    for field in fields:
        if _is_in_long_list(field.name, field.survey):
            found[field.name] = Suspicion(_TOO_LONG, is_sure=field.is_number)
    return {name: why for name, why in found.items() if why is not None}


def _without_losing_the_text(
    fields: list[Contents], suspects: dict[str, Suspicion]
) -> dict[str, Suspicion]:
    """Returns the suspects, with none left out unasked unless a text remains.

    A row's only text is read however well it predicts, unless the answer is written into it.
    """
    if any(x.is_main_text and x.name not in suspects for x in fields):
        return suspects
    content = [x for x in fields if not _is_an_identifier(x, suspects)] or fields
    texts = [x for x in content if x.is_text]
    if len(content) == 1 or (len(texts) == 1 and texts[0].is_main_text):
        only = (texts or content)[0]
        why = suspects.get(only.name)
        # What is left out as a path may be the real input, and this the label's description.
        is_in_doubt = why is not None and (
            why.holds_for_a_sole_text or (why.is_sure and len(content) > 1)
        )
        if not (is_in_doubt or _is_in_long_list(only.name, only.survey)):
            return {name: why for name, why in suspects.items() if name != only.name}
    unsure = [x.name for x in content if x.name in suspects]
    return suspects | {name: replace(suspects[name], is_sure=False) for name in unsure}


def _codes_that_may_be_content(
    fields: list[Contents], suspects: Mapping[str, Suspicion]
) -> dict[str, Suspicion]:
    """Returns a doubt of each code, such as a formula, if the rows are alike without it."""
    if not all(x.repeats for x in fields if x.name not in suspects):
        return {}
    codes = [x for x in fields if x.is_code and x.name in suspects]
    doubt = Suspicion("looks like a code, but the other fields repeat", False)
    return {x.name: doubt for x in codes if not _is_an_identifier(x, suspects)}


def _attributes_together(examiner: Examiner | None, fields: list[Contents]) -> dict[str, Suspicion]:
    """Returns doubts of the short fields beside a text: they are many, or give the answer away."""
    attributes = [x for x in fields if not (x.is_prose or x.is_called_text)]
    if len(attributes) == len(fields):  # with no text, they are what the task rests on
        return {}
    if len(attributes) > _MAX_ATTRIBUTES:
        return {x.name: Suspicion("is one of many short fields", False) for x in attributes}
    return {} if examiner is None else examiner.joint_suspicions(attributes)


def _is_an_identifier(field: Contents, suspects: Mapping[str, Suspicion]) -> bool:
    """Tells whether it is an `id`, a count, a time or a constant. A path may be the input."""
    is_named = bool(words_of(field.name) & IDENTIFIERS)
    is_count = field.is_time or (field.is_number and field.is_code)
    is_constant = len(field.column.values) == 1
    return field.name in suspects and not field.is_prose and (is_named or is_count or is_constant)


def _question(
    survey: Survey, readable: list[str], kept: list[str], doubts: Mapping[str, str]
) -> UserError:
    reasons = _by_list(survey, doubts, kept)
    lines = [f"  {name!r} {reason}." for name, reason in reasons.items()]
    usable = [x for x in readable if x in kept or doubts.get(x, _TOO_LONG) != _TOO_LONG]
    if kept:
        lines.append(f"Without these: --inputs {_as_flag(kept)}")
    if usable != kept:
        lines.append(f"With these: --inputs {_as_flag(usable)}")
    if _TOO_LONG in reasons.values():
        lines.append("To have a long list read, join its items into one text.")
    opening = f"which fields is the model to read? {_HOW}, leaving out any that new rows will lack."
    return UserError("\n".join([opening, *lines]))


def _as_flag(names: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(names)
    return shlex.quote(line.getvalue())


def _is_in_long_list(name: str, survey: Survey) -> bool:
    lists = (x for x in survey.ancestors(name) if survey.columns[x].kind == "list")
    return any(f"{outer}.{MAX_ITEMS}" in survey.columns for outer in lists)


def _by_list(survey: Survey, reasons: Mapping[str, str], kept: list[str]) -> dict[str, str]:
    """Returns the reasons, with one for the whole of a list of which nothing is read."""
    in_use = {outer for name in kept for outer in survey.ancestors(name)}
    shown: dict[str, str] = {}
    for name, reason in reasons.items():
        unused = (x for x in survey.ancestors(name) if x not in in_use)
        lists = (x for x in unused if survey.columns[x].kind == "list")
        shown.setdefault(next(lists, name), reason)
    return shown
