"""Which of a file's fields is the target, and which are its inputs."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from megatron_ptune.data.records import BadRowError, Record, plain_name
from megatron_ptune.planning.automatic.survey import Survey, is_in_a_long_list
from megatron_ptune.utils.errors import UserError, suggest

# The second kind often only describes a row that has a target of the first.
_TARGET_NAMES = (
    "label labels target answer answers output completion response summary highlights nertags",
    "class category intent sentiment topic tags",
)
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|ids|idx|index|uid|uuid|guid)|unnamed: \d+)|.*[a-z]I[dD]|"
)


def find_target(survey: Survey, given: str | None, file: str) -> str:
    names = [name for name in survey.columns if _is_outermost(name, survey)]
    if given is not None:
        alike = [name for name in survey.columns if plain_name(name) == plain_name(given)]
        if not alike:
            raise UserError(f"{file}: no row has the target {given!r}. {suggest(given, names)}")
        return given if given in alike else alike[0]
    names = [name for name in names if not _is_bookkeeping(name)]
    tiers = [[x for x in names if plain_name(x) in usual.split()] for usual in _TARGET_NAMES]
    tiers.append([name for name in names if survey.columns[name].has_labels])
    found = next((tier for tier in tiers if tier), [])
    if len(found) != 1:
        raise UserError(
            f"{file}: which field is to be predicted? Name it with --target (in Python, target=): "
            f"{', '.join(name[:40] for name in found or names)}. If the table has no header, add "
            "model.data.columns=[NAME,...]."
        )
    return found[0]


def find_inputs(survey: Survey, target: str, twin: str | None) -> list[str]:
    """The fields of text, less any that could give the answer away."""
    whole = target.partition(".")[0] if plain_name(target).startswith("answer") else target
    names = [
        name
        for name, column in survey.columns.items()
        if _is_text(name, survey)
        and not (name in (whole, twin) or name.startswith(f"{whole}.") or _is_bookkeeping(name))
        and not (
            name.endswith("_type") and {x.upper() for x in column.values} <= {"SPEECH", "TEXT"}
        )
    ]
    return [name for name in names if not _is_the_row_joined(name, names, target, survey)]


def find_twin(
    survey: Survey, target: str, records: Callable[[], Iterable[Record]]
) -> tuple[str | None, dict[str, str]]:
    """A field that says the same as the target's labels, and what it says for each."""
    labels = survey.columns[target]
    for name, column in survey.columns.items() if labels.has_labels else ():
        if name != target and column.has_labels and len(column.values) == len(labels.values):
            both = (x for x in records() if x.has(target) and x.has(name))
            pairs = {(x.text(target).strip(), x.text(name).strip()) for x in both}
            if len(pairs) == len(labels.values) and len(survey.columns) > 2:
                return name, dict(sorted(pairs))
    return None, {}


def find_words(survey: Survey, target: str) -> str | None:
    """The field whose words the target tags, one by one."""
    rows = [x for x in survey.first_rows if x.has(target)]
    for name in survey.columns:
        if name == target or not _is_outermost(name, survey) or "tag" in name.lower():
            continue
        with suppress(BadRowError):
            counts = [(len(x.words(name)), len(x.words(target))) for x in rows]
            tags = [tag for x in rows for tag in x.words(target)]
            if all(a == b for a, b in counts) and len(tags) > 2 * max(len(rows), len(set(tags))):
                return name
    return None


def _is_text(name: str, survey: Survey) -> bool:
    """The items of a text that happens to be in brackets are no fields."""
    outer = survey.columns.get(name.rpartition(".")[0])
    is_chance = outer is not None and outer.kind == "text"
    return survey.columns[name].kind == "text" and not (
        is_chance or is_in_a_long_list(name, survey)
    )


def _is_outermost(name: str, survey: Survey) -> bool:
    return name.rpartition(".")[0] not in survey.columns or "." not in name


def _is_bookkeeping(name: str) -> bool:
    return plain_name(name) == "taskname" or bool(_IDENTIFIER.fullmatch(name))


def _is_the_row_joined(name: str, inputs: list[str], target: str, survey: Survey) -> bool:
    """As Alpaca's `text` is: it has the answer in it, and another input too."""

    def holds(other: str) -> bool:
        rows = [x for x in survey.first_rows if x.has(name) and x.has(other)]
        return bool(rows) and all(str(x.value(other)).strip() in str(x.value(name)) for x in rows)

    longer = [x for x in inputs if x != name and not survey.columns[x].has_labels]
    with suppress(BadRowError):
        return holds(target) and any(map(holds, longer))
    return False
