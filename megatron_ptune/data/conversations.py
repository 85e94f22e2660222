"""A row's conversation, from any of the ways in which they are published to OpenAI's messages."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import BadRowError, Record, as_text, to_json
from megatron_ptune.tokenization.chat_turns import Message
from megatron_ptune.utils.errors import suggest
from megatron_ptune.utils.text_files import is_valid_unicode

_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "function_response", "observation", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '{"role": "user", "content": "..."}'


def is_turn_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_turn, value))


def read_turns(record: Record, name: str, role_of_text: str) -> list[Message]:
    """A field that is plain text is one turn."""
    given = record.value(name)
    turns = unfolded(given)
    turns = [turns] if _is_turn(turns) else turns
    if isinstance(given, str) and not is_turn_list(turns):
        return [{"role": role_of_text, "content": record.text(name)}]
    if not (isinstance(turns, list) and turns):
        raise BadRowError(f"the field {name!r} has no turns. Give a list, as in [{_EXAMPLE}].")
    return [_message(turn, f"{name}.{number}") for number, turn in enumerate(turns)]


def read_options(record: Record) -> dict[str, Any]:
    """The fields of a row that its chat template is given as well."""
    options = {x: _json_field(record, x, list) for x in ("tools", "documents") if record.has(x)}
    if record.has("chat_template_kwargs"):
        options |= _json_field(record, "chat_template_kwargs", dict)
    return {name: value for name, value in options.items() if value != []}


def _json_field(record: Record, name: str, kind: type) -> Any:
    value = unfolded(record.value(name))
    if not isinstance(value, kind):
        raise BadRowError(f"the field {name!r} is no JSON {kind.__name__}. Write it as one.")
    return _plain(value, name)


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def _message(turn: Any, place: str) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRowError(f"the turn {place} is no object. Write it as {_EXAMPLE}.")
    # A table gives every turn every key, with null where it has none.
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise BadRowError(f"the turn {place} has the role {speaker!r}. {suggest(speaker, _ROLES)}")
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if speaker == "function_call":
        content, calls = "", content
    if calls:
        rest["tool_calls"] = _tool_calls(calls, place)
    elif content is None:
        raise BadRowError(f"the turn {place} has no content. Write it as {_EXAMPLE}.")
    return {"role": _ROLES[speaker], "content": _content(content, place), **_plain(rest, place)}


def _content(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(x, Mapping) and "type" in x for x in content):
        for part in content:
            if part["type"] not in _TEXT_PARTS:
                raise BadRowError(f"the turn {place} has {part['type']!r} content. Give only text.")
        return "".join(as_text(place, part.get("text")) for part in content)
    if isinstance(content, list | dict):  # a tool's result
        content = to_json(content)
    return "" if content is None else as_text(place, content)


def _tool_calls(given: Any, place: str) -> list[Message]:
    calls = unfolded(given.strip() if isinstance(given, str) else given)
    nested = []
    for call in calls if isinstance(calls, list) else [calls]:
        is_bare = not (isinstance(call, Mapping) and "function" in call)
        nested.append({"type": "function", "function": call} if is_bare else call)
        with suppress(LookupError, TypeError):
            if isinstance(nested[-1]["function"]["name"], str):
                continue
        raise BadRowError(f"a tool call of the turn {place} has no name. Give name and arguments.")
    return nested


def _plain(value: Any, place: str) -> Any:
    """With numbers as numbers, which a template writes without quotes."""
    text = to_json(value)
    if not is_valid_unicode(text):
        raise BadRowError(f"the field {place!r} is not valid Unicode. Save the file as UTF-8.")
    return json.loads(text)
