"""Reading tool calls from a reply. White space between a form's tags and signs does not count."""

import ast
import json
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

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
            arguments = self._parameters(form.arguments, self._functions.get(name or "", {}))
        elif isinstance(form.arguments, Envelope):
            name, arguments = _opened(self._json_object(), form.arguments)
        else:
            arguments = self._json_object()
        is_known = isinstance(name, str) and name in (self._functions or filter(None, [name]))
        if not (is_known and isinstance(arguments, dict) and _is_json([name, arguments])):
            raise _NoCallError
        return as_openais({"name": name, "arguments": arguments})

    def _json_object(self) -> dict[str, Any]:
        self.take(r"\s*(?=\{)")
        try:
            value, self._place = json.JSONDecoder().raw_decode(self._text, self._place)
        except (ValueError, RecursionError):
            raise _NoCallError from None
        return dict(value)

    def _parameters(self, form: Parameters, schema: Schema) -> dict[str, Any]:
        arguments, properties = dict[str, Any](), properties_of(schema)
        text, other = _before_value(form.around_text[0]), _before_value(form.around_other[0])
        start = f"{_loosely(form.before_key)}(?P<key>{_KEY})(?:(?P<text>{text})|{other})"
        while found := self.peek(_loosely(form.separator if arguments else "") + start):
            self._place, key = found.end(), found["key"].strip()
            is_text = found["text"] is not None
            value = self._up_to((form.around_text if is_text else form.around_other)[1])
            if text == other:
                arguments[key] = _typed(value, alternatives(properties.get(key, {}), schema))
            else:
                arguments[key] = value if is_text else _literal(value)
        return arguments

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


def _is_json(value: Any) -> bool:
    """Whether it has no NaN, half of a character or special token."""
    try:
        return is_valid_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        return False
