"""Reading tool calls from a reply. White space between a form's tags and signs does not count."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

from megatron_ptune.data.replies.forms import (
    ID,
    NAME,
    CallForm,
    Envelope,
    Parameters,
    ReplyForm,
    Schema,
    first_tag,
)
from megatron_ptune.data.replies.schemas import alternatives, properties_of
from megatron_ptune.data.tokenization.template_forms import Message, as_openais
from megatron_ptune.utils.text_files import is_valid_unicode

_WORD = r"""[^\s"<>(){}\[\]\ud800-\udfff]+"""
_KEY = r"""[^\n"<>\ud800-\udfff]+?"""
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class CallText(NamedTuple):
    """A function's name, and as much of its arguments' JSON as there is so far."""

    name: str
    arguments: str

    @classmethod
    def of(cls, call: Message) -> "CallText":
        function = call["function"]
        return cls(function["name"], _dumped(function["arguments"]))


class _NoCallError(Exception):
    """The text is not what the form has in this place."""


def read_calls(text: str, start: int, form: ReplyForm) -> tuple[list[Message], int]:
    """Returns the calls that open at `start` of a marked text, and where they end.

    If no valid one opens there, it returns none.
    """
    assert form.calls is not None
    reader, calls = _CallReader(text, start, form.calls, form), []
    closed: tuple[list[Message], int] = [], start
    with suppress(_NoCallError):
        lead: str | None = form.calls.opening
        while lead is not None:
            reader.take(_loosely(lead))
            calls.append(reader.call())
            if closing := reader.peek(_loosely(form.calls.closing)):
                closed = list(calls), closing.end()
            lead = form.calls.between
    return closed


def begun_calls(text: str, start: int, form: ReplyForm, *, is_whole: bool) -> list[CallText]:
    """Returns the calls from `start` on, the last perhaps unfinished. A grammar must bind them."""
    assert form.calls is not None
    reader, calls = _CallReader(text, start, form.calls, form), []
    with suppress(_NoCallError):
        lead: str | None = form.calls.opening
        while lead is not None:
            reader.take(_loosely(lead))
            calls.append(copy(reader).begun_call(is_whole=is_whole))
            reader.call()
            lead = form.calls.between
    return calls


class _CallReader:
    def __init__(self, text: str, place: int, calls: CallForm, form: ReplyForm) -> None:
        self._text, self._place = text, place
        self._form, self._functions = calls, form.functions

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._place)

    def take(self, pattern: str) -> re.Match[str]:
        if (match := self.peek(pattern)) is None:
            raise _NoCallError
        self._place = match.end()
        return match

    def call(self) -> Message:
        name, form = self.take(_header(self._form.header)).groupdict().get("name"), self._form
        arguments: Any
        if isinstance(form.arguments, Parameters):
            arguments = dict(self._parameters(form.arguments, name))
        elif isinstance(form.arguments, Envelope):
            name, arguments = _opened(self._json_object(), form.arguments)
        else:
            arguments = self._json_object()
        is_known = isinstance(name, str) and name in (self._functions or filter(None, [name]))
        if not (is_known and isinstance(arguments, dict) and _is_json([name, arguments])):
            raise _NoCallError
        return as_openais({"name": name, "arguments": arguments})

    def begun_call(self, *, is_whole: bool) -> CallText:
        name, form = self.take(_header(self._form.header)).groupdict().get("name"), self._form
        if isinstance(form.arguments, Parameters):
            return CallText(name or "", self._begun_parameters(form.arguments, name, is_whole))
        if isinstance(form.arguments, Envelope):
            key, other = (_loosely(f'"{x}":') for x in form.arguments[:2])
            name = json.loads(self.take(rf'\s*\{{{key}\s*("(?:[^"\\]|\\.)*")\s*,{other}')[1])
        start = self.take(r"\s*(?=\{)").end()
        try:
            self._json_object()
        except _NoCallError:
            return CallText(name or "", self._text[start:])
        return CallText(name or "", self._text[start : self._place])

    def _begun_parameters(self, form: Parameters, name: str | None, is_whole: bool) -> str:
        """Returns the JSON of the finished ones. Before the first, the name may yet go on."""
        members, is_closed = [], False
        with suppress(_NoCallError):
            for key, value in self._parameters(form, name):
                members.append(f"{_dumped(key)}: {_dumped(value)}")
            ends = (x for x in (self._form.closing, self._form.between) if x is not None)
            is_closed = any(self.peek(_loosely(x)) for x in ends if x.strip() or is_whole)
        if not (members or is_closed):
            raise _NoCallError
        return "{" + ", ".join(members) + "}" * is_closed

    def _json_object(self) -> dict[str, Any]:
        self.take(r"\s*(?=\{)")
        try:
            value, self._place = json.JSONDecoder().raw_decode(self._text, self._place)
        except (ValueError, RecursionError):
            raise _NoCallError from None
        return dict(value)

    def _parameters(self, form: Parameters, name: str | None) -> Iterator[tuple[str, Any]]:
        schema, lead = self._functions.get(name or "", {}), ""
        properties = properties_of(schema)
        text, other = _before_value(form.around_text[0]), _before_value(form.around_other[0])
        start = f"{_loosely(form.before_key)}(?P<key>{_KEY})(?:(?P<text>{text})|{other})"
        while found := self.peek(lead + start):
            self._place, key, lead = found.end(), found["key"].strip(), _loosely(form.separator)
            is_text = found["text"] is not None
            value = self._up_to((form.around_text if is_text else form.around_other)[1])
            if text == other:
                yield key, _typed(value, alternatives(properties.get(key, {}), schema))
            else:
                yield key, value if is_text else _literal(value)

    def _up_to(self, literal: str) -> str:
        """A text keeps its own white space, so only the form's is taken off."""
        end = self._text.find(first_tag(literal), self._place)
        if end < 0:
            raise _NoCallError
        value, self._place = self._text[self._place : end], end
        self.take(_loosely(literal))
        return value.removesuffix(literal[: -len(literal.lstrip())])


@lru_cache(maxsize=1024)
def _loosely(literal: str) -> str:
    return "".join(rf"\s*{re.escape(piece)}" for piece in re.findall(r"\w+|\S", literal))


def _before_value(literal: str) -> str:
    return f"{_loosely(literal)}(?:{re.escape(literal[len(literal.rstrip()) :])})?"


@lru_cache(maxsize=64)
def _header(header: str) -> str:
    """Models leave out the id that their template writes, so that and its lead are optional."""
    *pieces, last = re.split(f"([{NAME}{ID}])", header)
    pattern = ""
    for lead, slot in zip(pieces[::2], pieces[1::2], strict=True):
        if slot == ID:
            pattern += rf"(?:{_loosely(lead)}\s*{_WORD})?"
        else:
            name = "(?P=name)" if "(?P<name>" in pattern else f"(?P<name>{_WORD})"
            pattern += rf"{_loosely(lead)}\s*{name}"
    return pattern + _loosely(last)


def _opened(call: dict[str, Any], keys: Envelope) -> tuple[Any, Any]:
    """Returns a call's name and arguments. Any other key would be an argument that is lost."""
    others = [key for key in call if key not in (keys.name, keys.id, "id", "type")]
    if others not in ([], [keys.arguments], ["arguments"], ["parameters"]):
        raise _NoCallError
    return call.get(keys.name), call[others[0]] if others else {}


def _typed(text: str, schemas: list[Schema]) -> Any:
    """Returns a parameter's value. Only its schema tells whether `7` is a number or a text."""
    if any(text in _listed(schema) for schema in schemas):
        return text
    try:
        value = _literal(text)
    except _NoCallError:
        return text
    types = {str(schema.get("type")) for schema in schemas}
    is_admitted = "string" not in types or types & _JSON_TYPES.get(type(value), set())
    return value if is_admitted and not isinstance(value, str) else text


def _listed(schema: Schema) -> list[Any]:
    return schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]


def _literal(text: str) -> Any:
    """Returns a value in JSON, or as Python prints it, which some templates leave to Jinja."""
    for parse in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            value = parse(text.strip())
            if _is_json(value) and type(value) in (str, *_JSON_TYPES):
                return value
    raise _NoCallError


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_json(value: Any) -> bool:
    """Whether it has no NaN, half of a character or special token."""
    try:
        return is_valid_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        return False
