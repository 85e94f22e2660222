"""Which of a file's fields is to be predicted, and what goes with it."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from megatron_ptune.data.records import BadRowError, Record, plain_name
from megatron_ptune.planning.automatic.field_names import (
    ANSWER_WORDS,
    CLASS_WORDS,
    is_bookkeeping,
    words_of,
)
from megatron_ptune.planning.automatic.survey import Survey
from megatron_ptune.utils.errors import UserError, suggest

_NAME_SHOWN = 40
_WITHOUT_HEADER = "If the table has no header, add model.data.columns=[NAME,...]."


def find_target(survey: Survey, given: str | None, file: str) -> str:
    if given is not None:
        alike = [name for name in survey.columns if plain_name(name) == plain_name(given)]
        if not alike:
            hint = suggest(given, survey.outermost)
            raise UserError(f"{file}: no row has the target {given!r}. {hint}")
        return given if given in alike else alike[0]
    found = likely_targets(survey)
    if len(found) != 1:
        listed = ", ".join(name[:_NAME_SHOWN] for name in found or survey.outermost)
        raise UserError(
            f"{file}: which field is to be predicted? Name it with --target (in Python, target=): "
            f"{listed}. {_WITHOUT_HEADER}"
        )
    column = survey.columns[found[0]]
    if column.has_labels and found[0] in column.values:
        raise UserError(
            f"{file}: its column {found[0]!r} is named as a label is. {_WITHOUT_HEADER}"
        )
    return found[0]


def likely_targets(survey: Survey, *, by_name: bool = False) -> list[str]:
    """Those that the first fitting rule finds."""
    names = survey.outermost
    labelled = [name for name in names if survey.columns[name].has_labels]
    content = [name for name in names if not is_bookkeeping(name)]
    rules = [
        [x for x in names if words_of(x) in [{word} for word in ANSWER_WORDS] + [{"ner", "tag"}]],
        [x for x in names if words_of(x) in [{word} for word in CLASS_WORDS]],
        [x for x in labelled if words_of(x) & {"label", "class"}],
        [x for x in labelled if x in content and len(content) == 2 and not by_name],
    ]
    return next((found for found in rules if found), [])


def label_names(
    survey: Survey, target: str, records: Callable[[], Iterable[Record]]
) -> dict[str, str]:
    """For labels that are numbers, from a field that spells each one out."""
    labels = survey.columns[target].values
    if not survey.columns[target].has_labels or not all(map(_is_whole_number, labels)):
        return {}
    for name, column in survey.columns.items():
        are_words = column.has_labels and not any(map(_is_whole_number, column.values))
        if are_words and len(column.values) == len(labels) and len(survey.outermost) > 2:
            both = (x for x in records() if x.has(target) and x.has(name))
            with suppress(BadRowError):
                pairs = {(x.text(target).strip(), x.text(name).strip()) for x in both}
                if len(pairs) == len(labels):
                    return dict(sorted(pairs))
    return {}


def tagged_field(survey: Survey, target: str) -> str | None:
    """The one whose words the target tags, one by one."""
    rows = [x for x in survey.sample if x.has(target)]
    for name in survey.outermost:
        if name == target or "tag" in words_of(name):
            continue
        with suppress(BadRowError):
            tags = [tag for x in rows for tag in x.words(target)]
            are_aligned = all(len(x.words(name)) == len(x.words(target)) for x in rows)
            if are_aligned and len(tags) > 2 * max(len(rows), len(set(tags))):
                return name
    return None


def _is_whole_number(text: str) -> bool:
    return text.removeprefix("-").isdigit()
