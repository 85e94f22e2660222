"""What a field's name says of it. Names break ties and raise doubts; the rows decide the rest."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ANSWERS = _words("label answer output completion response target")
"""The usual names of what is to be predicted."""
JUDGEMENTS = _words(
    "class intent sentiment stance emotion polarity verdict correct grade rating score star"
)
"""These name a target too, or a judgement of the answer beside them."""
DESCRIPTIONS = _words("category topic tag genre summary highlight")
"""These often only describe a row that has a target of another name."""
TEXTS = _words(
    "text input source prompt instruction question query problem context passage paragraph "
    "document article sentence premise hypothesis claim message body content title subject "
    "headline review tweet post utterance dialogue option choice"
)
"""The usual names of what is to be read."""
OPTIONS = _words("option choice candidate alternative ending answer ans op opt sol")
WORKINGS = _words("solution rationale explanation reasoning justification")
IDENTIFIERS = _words("id idx qid uid uuid guid split fold")
PROVENANCE = _words(
    "index version user username author date time timestamp created url file filename path "
    "location timezone coord annotator rater worker confidence vote agreement"
)
"""Where a row came from, and how it got its label."""

_QUALIFIERS = _words("gold true correct final key ground truth")


def words_of(name: str) -> frozenset[str]:
    """Returns the words of `answerStart`, `answer_start` or `Answer starts`, in the singular."""
    return frozenset(_in_order(name))


def last_word(name: str) -> str:
    """Returns the word that says what a field is: `user_query` is a query, `post_date` a date."""
    return "".join(_in_order(name)[-1:])


def _in_order(name: str) -> list[str]:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [re.sub(r"(?<!s)s$", "", re.sub("ies$", "y", word.lower())) for word in words]


def main_words(name: str) -> frozenset[str]:
    """Returns the words of a name without those that only qualify it, as in `gold_label`."""
    return words_of(name) - _QUALIFIERS or words_of(name)


def is_called(name: str, words: frozenset[str]) -> bool:
    """Returns whether a name is made of these words alone."""
    return bool(main_words(name)) and main_words(name) <= words


def stem(name: str) -> str:
    """Returns what the names of a series share, as `choice1`, `choice2` or `opa`, `opb` do."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.sub(r"[0-9]+|(?<![a-z])[a-h]$|(?<=^op)[a-h]$", "", spaced)
