"""What a field's name says of it."""

import re

from megatron_ptune.data.records import plain_name

ANSWER_WORDS = frozenset(
    {"label", "target", "answer", "output", "completion", "response", "summary", "highlight"}
)
CLASS_WORDS = frozenset({"class", "category", "intent", "sentiment", "topic", "tag"})
"""These often only describe a row that has a target of another name."""

_IDENTIFIERS = frozenset({"id", "idx", "index", "qid", "uid", "uuid", "guid", "unnamed"})


def words_of(name: str) -> set[str]:
    """Of `answerStart`, `answer_start` or `Answer starts`, in the singular."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return {re.sub(r"(?<!s)s$", "", word.lower()) for word in words}


def is_bookkeeping(name: str) -> bool:
    return plain_name(name) in ("", "taskname") or not words_of(name).isdisjoint(_IDENTIFIERS)
