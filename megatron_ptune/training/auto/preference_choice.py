"""Recognising preferences, in the shapes that TRL and LLaMA-Factory have for them."""

from typing import Any

from megatron_ptune.data.bad_answers import verdict_in
from megatron_ptune.data.conversation_source import PROMPT
from megatron_ptune.data.conversations import is_turn
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.preference_rows import LABEL_FIELD, REJECTED_FIELD
from megatron_ptune.data.records import plain_name
from megatron_ptune.training.auto.conversation_choice import are_unanswered
from megatron_ptune.training.auto.field_names import words_of
from megatron_ptune.training.auto.survey import Survey

_BETTER, _WORSE = {"chosen", "accepted", "preferred"}, {"rejected"}
_ANSWER_WORDS = {"response", "answer", "completion", "output", "reply", "text", "message"}
_REPLIES = ("completion", "output", "response", "reply", "answer")


def find_preferences(survey: Survey) -> dict[str, Any] | None:
    """Returns the keys that make a task learn from the rows' judged answers, if they have any."""
    keys = _pairs(survey) or _marks(survey)
    return keys and {"objective": "preference", **keys}


def judging_fields(survey: Survey, keys: dict[str, Any]) -> set[str]:
    """Returns the fields that tell which answer is better, such as `score_chosen`."""
    of_a_side = {name for name in survey.outermost if words_of(name) & (_BETTER | _WORSE)}
    return (of_a_side | {keys.get(LABEL_FIELD, "")}) - {keys.get("answer_field")}


def conversation_field(survey: Survey, keys: dict[str, Any]) -> str | None:
    """Returns the `messages_field`, or None for texts. No row need have it, if its answers do."""
    answer, columns = keys.get("answer_field"), survey.columns
    aside = {answer, *judging_fields(survey, keys)}
    turns = [x for x in survey.outermost if columns[x].kind == "turns" and x not in aside]
    if turns or answer is None:
        return turns[0]
    first = next((unfolded(x.value(answer)) for x in survey.sample if x.has(answer)), None)
    if columns[answer].kind != "turns" and not is_turn(first):
        return None
    return next((name for name in survey.outermost if plain_name(name) == PROMPT), "messages")


def _pairs(survey: Survey) -> dict[str, str] | None:
    better, worse = (
        [x for x in survey.outermost if words_of(x) & side and words_of(x) <= side | _ANSWER_WORDS]
        for side in (_BETTER, _WORSE)
    )
    if len(better) != 1 or len(worse) != 1:
        return None
    # Under TRL's names, a number or a yes may well be an answer.
    has_trls_names = PROMPT in survey.columns or "chosen" in words_of(better[0])
    if not has_trls_names and _are_outcomes(survey, worse[0]):
        return None
    return {"answer_field": better[0], REJECTED_FIELD: worse[0]}


def _marks(survey: Survey) -> dict[str, str] | None:
    """Returns only what is surely a mark, since a `label` beside two texts is often their class."""
    names = {plain_name(name): name for name in survey.outermost}
    mark = names.get("ktotag") or names.get("label")
    if mark is None or not _are_verdicts(survey, mark):
        return None
    values = {value.lower() for value in survey.columns[mark].values}
    if all(map(verdict_in, values)):  # with nothing to avoid, they are ordinary rows
        return None
    replies = _REPLIES if "ktotag" in names else _REPLIES[:1]
    if reply := next((names[x] for x in replies if x in names), None):
        return {"answer_field": reply, LABEL_FIELD: mark}
    turns = [name for name in survey.outermost if survey.columns[name].kind == "turns"]
    is_sure = "ktotag" in names or values <= {"true", "false"}
    if is_sure and len(turns) == 1 and not are_unanswered(survey, turns[0]):
        return {LABEL_FIELD: mark}
    return None


def _are_outcomes(survey: Survey, name: str) -> bool:
    """Returns whether a column says if, or counts how often, something was rejected."""
    are_counts = all(value.isdigit() for value in survey.columns[name].values)
    return are_counts or _are_verdicts(survey, name)


def _are_verdicts(survey: Survey, name: str) -> bool:
    return all(verdict_in(value) is not None for value in survey.columns[name].values)
