"""Finding the form of a template's tool calls, by having it write some."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron_ptune.data.replies.forms import ID, NAME, CallForm, Envelope, Parameters, ReplyForm
from megatron_ptune.data.replies.reading import read_reply
from megatron_ptune.data.tokenization.jinja_client import TemplateError
from megatron_ptune.data.tokenization.template_forms import Message, as_openais
from megatron_ptune.utils.prefixes import common_start

Write = Callable[[Sequence[Message]], str]
"""Gives the marked text of a turn with these calls. Raises TemplateError."""

FUNCTION = "q8c41name"
_KEY, _SECOND_KEY, _TEXT, _NUMBER = "q8c41key", "q8c41other", "q8c41text", 80418041
_IDS = "q8c41id01", "q8c41id02"
_SIMPLE = {_KEY: _TEXT}
_HARD = {"a": ' "é" <b>\\\n\n{c} ', "b": 7, "c": True, "d": [0.5, {"e": None}], "f": "12"}
_HARD_SCHEMA = {"properties": {"f": {"type": "string"}}}


def call_form(write: Write, reply: ReplyForm) -> CallForm | None:
    """Returns the form of a template's calls, or None if what it writes cannot be read back."""

    def written(*calls: dict[str, Any]) -> str:
        turn = [{"id": id_, **_call(x)} for id_, x in zip(_IDS, calls, strict=False)]
        return write(turn).replace(_IDS[1], _IDS[0])

    def reads_back(form: CallForm, *calls: dict[str, Any]) -> bool:
        asked = replace(reply, calls=form, functions={FUNCTION: _HARD_SCHEMA})
        found = read_reply(written(*calls), asked, is_whole=True)
        return not found.text.strip() and list(found.calls) == list(map(_call, calls))

    try:
        form = _single_form(written)
        if not (reads_back(form, _HARD) and reads_back(form, {})):
            return None
    except (TemplateError, ValueError):
        return None
    with suppress(TemplateError):
        one, two = written(_SIMPLE), written(_SIMPLE, _SIMPLE)
        first, last = one.removesuffix(form.closing), one.removeprefix(form.opening)
        several = replace(form, between=two[len(first) : -len(last)])
        if len(two) > len(one) and reads_back(several, {}, _HARD):
            return several
    return form


def _call(arguments: dict[str, Any]) -> Message:
    return as_openais({"name": FUNCTION, "arguments": arguments})


def _single_form(written: Callable[..., str]) -> CallForm:
    """Raises ValueError if the turn has no such parts."""
    text = written(_SIMPLE)
    start, stop, arguments = _json_arguments(text) or _parameters(text, written)
    before = text[:start].replace(FUNCTION, NAME).replace(_IDS[0], ID)
    opening = re.split(f"[{NAME}{ID}]", before)[0]
    header = before.removeprefix(opening)
    return CallForm(
        opening=opening, header=header, arguments=arguments, between=None, closing=text[stop:]
    )


def _json_arguments(text: str) -> tuple[int, int, Envelope | None] | None:
    """Returns the place of the object that has the arguments, and its keys if it has more."""
    for brace in re.finditer(r"\{", text):
        try:
            value, stop = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if value == _SIMPLE:
            return brace.start(), stop, None
        keys = {json.dumps(x): key for key, x in value.items()}
        name, arguments, id_ = (keys.get(json.dumps(x)) for x in (FUNCTION, _SIMPLE, _IDS[0]))
        if name and arguments:
            return brace.start(), stop, Envelope(name, arguments, id_)
    return None


def _parameters(text: str, written: Callable[..., str]) -> tuple[int, int, Parameters]:
    """Returns the place of what a call with a parameter has more than one without, and its form."""
    empty = written({})
    start = len(common_start(empty, text))
    after = len(empty) - start

    def added(call: str) -> str:
        return call[start : len(call) - after]

    before_key, with_text = added(text).split(_KEY)
    _, with_number = added(written({_KEY: _NUMBER})).split(_KEY)
    before_text, after_text = with_text.split(_TEXT)
    before_other, after_other = with_number.split(str(_NUMBER))
    if not (after_text.strip() and after_other.strip()):
        raise ValueError("nothing ends a value")
    second = added(text).replace(_KEY, _SECOND_KEY)
    both = added(written({_KEY: _TEXT, _SECOND_KEY: _TEXT}))
    separator = both.removeprefix(added(text)).removesuffix(second)
    form = Parameters(before_key, (before_text, after_text), (before_other, after_other), separator)
    return start, len(text) - after, form
