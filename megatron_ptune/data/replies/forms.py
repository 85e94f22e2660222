"""The form in which a chat template writes a reply's reasoning and tool calls.

Its texts are *marked*: a special token stands in them as one lone surrogate, which no decoded text
contains. So a tag that the model spells out in letters is never taken for the token.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FIRST_MARK = 0xD800
MARK = re.compile("[\ud800-\udbfd]")
NAME, ID = "\udbfe", "\udbff"
"""The places of a call's name and id in its header."""

_TAG = re.compile(rf"{MARK.pattern}|.+?(?:>|(?=\s|{MARK.pattern}|\Z))")

Schema = Mapping[str, Any]


class SpecialToken(NamedTuple):
    """A special token that a reply's form has."""

    id: int
    spelling: str


class ReasoningForm(NamedTuple):
    """The tags around reasoning, and the white space between them and the answer."""

    opening: str
    closing: str
    gap: str


class Envelope(NamedTuple):
    """The keys of a call that is one JSON object, with the name beside the arguments."""

    name: str
    arguments: str
    id: str | None


class Parameters(NamedTuple):
    """Arguments that are written one by one, as in XML, with a text as it is."""

    before_key: str
    around_text: tuple[str, str]
    """What stands between a key and its text, and what follows the text."""
    around_other: tuple[str, str]
    """The same for any other value."""
    separator: str


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """A turn's calls: the opening, each call's header and arguments, and the closing."""

    opening: str
    header: str
    arguments: Envelope | Parameters | None
    """None for a plain JSON object."""
    between: str | None
    """None if a turn can have only one call."""
    closing: str

    @property
    def trigger(self) -> str:
        """The tag that tells calls from text. Without one, a call is the whole reply."""
        return first_tag(self.opening)

    @property
    def is_unmistakable(self) -> bool:
        """Whether an ordinary answer, such as one in JSON, would not have its trigger."""
        return bool(MARK.fullmatch(self.trigger)) or self.trigger.startswith("<")


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    """How to read the reply to one conversation."""

    marks: Mapping[str, SpecialToken]
    reasoning: ReasoningForm
    calls: CallForm | None
    keeps_calls_as_text: bool = False
    """Whether calls stay text, with their special tokens: they have no form, or none is wanted."""
    head: str = ""
    """Text that the model writes before every answer, after any reasoning."""
    reasons: Literal["never", "maybe", "already"] = "never"
    """What the template expects after this prompt, which may have opened the reasoning already."""
    functions: Mapping[str, Schema] = field(default_factory=dict)
    """The schema of each tool's arguments. If there is none, a call may have any name."""
    binds_calls: bool = False
    """Whether a grammar makes each call valid, so that one can be streamed before its end."""
    has_one_call: bool = False
    """Whether any calls after the first are dropped."""

    def spelled(self, marked: str) -> str:
        """Returns a text with its special tokens written out."""
        return MARK.sub(lambda match: self.marks[match[0]].spelling, marked)


def first_tag(literal: str) -> str:
    """Returns a text's first special token, tag or word, or nothing if it is blank."""
    tag = _TAG.match(literal.lstrip())
    return tag[0] if tag else ""
