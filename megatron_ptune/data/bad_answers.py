"""The marks by which a data set says that an answer is one to avoid."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from megatron_ptune.config.specs.template import Template
from megatron_ptune.data.records import BadRowError, Record, plain_name, to_json

_NO = ("false", "bad", "rejected", "undesirable", "thumbs_down", "thumbs-down", "dislike")
_NO_OR_ZERO = (*_NO, "no", "0", "0.0", "-1", "-1.0")
_YES = ("true", "yes", "1", "1.0")

_GOOD = (*_YES, "good", "chosen", "desirable", "thumbs_up", "thumbs-up", "like")

_VERDICTS = ("ktotag", "desirable", "isdesirable", "isgood", "ischosen")
"""The marks that judge an answer of any name. The others judge only a reply."""

_ROW_MARKS = (
    dict.fromkeys((*_VERDICTS, "thumbsup", "preferred", "chosen", "iscorrect"), _NO_OR_ZERO)
    | {"label": _NO_OR_ZERO, "rating": _NO, "feedback": _NO}
    | dict.fromkeys(("rejected", "isrejected", "isbad", "thumbsdown"), _YES)
)
"""The plain names of a row's marks, with the values that mean a bad answer."""

_WEIGHTS = ("weight", "lossweight")
_TURN_MARKS = (
    _ROW_MARKS
    | dict.fromkeys((*_WEIGHTS, "train", "training", "loss"), _NO_OR_ZERO)
    | dict.fromkeys(("mask", "masked"), _YES)
)
"""The plain names of a turn's keys, with the values that keep it from being learned."""

_BETTER = ("chosen", "accepted", "preferred")
_MAY_BE_CLASSES = ("output", "answer")
_REPLIES = ("completion", "response", "reply", *_MAY_BE_CLASSES)
_MAX_WORDS_IN_A_CLASS = 3


def mark_fields(names: Iterable[str], answer_field: str | None) -> list[str]:
    """Returns the fields that may judge a row's answer. A conversation has no `answer_field`."""
    return [name for name in names if _bad_values(name, answer_field)]


def verdict_in(value: Any) -> bool | None:
    """Returns whether a mark says that an answer is good, or None if it is no such mark."""
    spelt = _spelt(value)
    return spelt in _GOOD if spelt in (*_GOOD, *_NO_OR_ZERO) else None


def is_rejected_side(name: str, names: Iterable[str]) -> bool:
    """Returns whether a field is the worse answer of a preference pair, among a row's fields."""
    if "rejected" not in plain_name(name):
        return False
    better = {*_BETTER, *(plain_name(name).replace("rejected", word) for word in _BETTER)}
    return any(plain_name(str(other)) in better for other in names)


def check_answer_is_good(record: Record, template: Template, read: Collection[str]) -> None:
    """Refuse an answer that is marked as bad. A field that the task has `read` is no mark."""
    learned = _learned_field(template, read)
    if learned is None:
        return
    if is_rejected_side(learned.partition(".")[0], record.fields):
        raise BadRowError(
            f"{learned!r} is the worse answer of a pair, and would be learned as a good one. "
            "Name the chosen one."
        )
    answer_field = None if template.messages_field and not _is_a_label(learned) else learned
    for name, value in record.fields.items():
        values = _bad_values(name, answer_field)
        if not (values and _spelt(value) in values):
            continue
        is_text = plain_name(name) in map(plain_name, read) or is_rejected_side(name, [learned])
        if not (is_text or _is_the_answers_class(record, name, learned)):
            raise BadRowError(
                f"its answer is marked as bad ({name}: {_spelt(value)}). Remove such rows, "
                "train on the others with model.data.skip_bad_rows=true, or learn from both kinds "
                "with objective: preference. If the field means something else, rename it."
            )


def is_marked_turn(turn: Mapping[str, Any], place: str) -> bool:
    """Returns whether a turn is marked as context, and so is not to be learned."""
    if turn.get("train_detail"):  # axolotl's marks on stretches of a turn
        raise BadRowError(f"the turn {place} has a train_detail. Mark whole turns, with weight.")
    is_marked = False
    for key, value in turn.items():
        name = plain_name(str(key))
        if name in _WEIGHTS and _spelt(value) not in (*_NO_OR_ZERO, *_YES):
            raise BadRowError(f"the turn {place} has the {key} {to_json(value)}. Give 0 or 1.")
        is_marked |= _spelt(value) in _TURN_MARKS.get(name, ())
    return is_marked


def _is_the_answers_class(record: Record, name: str, answer_field: str) -> bool:
    """Whether the field is a `label` such as 0 beside a short answer such as `negative`."""
    if plain_name(name) != "label" or plain_name(answer_field) not in _MAY_BE_CLASSES:
        return False
    is_short = len(str(record.fields.get(answer_field)).split()) <= _MAX_WORDS_IN_A_CLASS
    return is_short and _spelt(record.fields[name]) not in _NO


def _learned_field(template: Template, read: Collection[str]) -> str | None:
    """Returns the field with the answer, also where a task learns its whole text."""
    if template.has_answer or template.answer_only_loss:
        return template.answer_field or template.messages_field
    return next((name for name in read if plain_name(name) in (*_REPLIES, "rejected")), None)


@lru_cache(maxsize=1024)
def _is_a_label(answer_field: str) -> bool:
    """Whether the task learns to judge or to classify, and so needs the rows of every label."""
    name = plain_name(answer_field)
    return "label" in name or name in (*_VERDICTS, "thumbsup", "iscorrect")


@lru_cache(maxsize=1024)
def _bad_values(name: str, answer_field: str | None) -> tuple[str, ...]:
    """Returns the values by which a field marks the answer, or a conversation's turns, as bad."""
    if answer_field is not None and _is_a_label(answer_field):
        return ()
    key, answer = plain_name(str(name)), answer_field and plain_name(answer_field)
    if key in _VERDICTS or answer in (None, *_REPLIES):
        return _ROW_MARKS.get(key, ())
    return ()


def _spelt(value: Any) -> str:
    return "" if isinstance(value, list | dict) else str(value).strip().lower()
