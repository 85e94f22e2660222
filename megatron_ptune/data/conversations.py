"""A row's conversation, from any of the ways in which they are published to OpenAI's messages."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_ptune.data.bad_answers import is_marked_turn
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import BadRowError, Record, as_text, to_json
from megatron_ptune.data.tokenization.reasoning import CLOSING
from megatron_ptune.data.tokenization.template_forms import GIVEN, Message, as_openais
from megatron_ptune.utils.errors import suggest
from megatron_ptune.utils.text_files import is_valid_unicode

_CALLERS = ("function_call", "tool_call")
_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS),
    "tool": ("tool", "function", "function_response", "tool_response", "observation", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_CALL_PARTS = ("tool_call", "tool_use")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_EXAMPLE = '{"role": "user", "content": "..."}'


def is_turn(value: Any) -> bool:
    """Returns whether a value is a turn, in OpenAI's form or ShareGPT's."""
    if not isinstance(value, Mapping):
        return False
    is_mixed = "content" in value and str(value.get("from")).lower() in _ROLES  # and no email
    return "role" in value or {"from", "value"} <= value.keys() or is_mixed


def is_turn_list(value: Any) -> bool:
    """Returns whether a value is a list of one or more turns."""
    return isinstance(value, list | tuple) and bool(value) and all(map(is_turn, value))


def answered_calls(record: Record, name: str) -> list[Any] | None:
    """Returns the tool calls that an answer's field holds, or None if it holds something else.

    JSON text counts, and so does a list of no calls, only in a row that has tools.
    """
    given, has_tools = record.value(name), record.has("tools") or record.has("functions")
    calls = _unfolded_text(given) if has_tools else given
    calls = [calls] if has_tools and isinstance(calls, Mapping) else calls
    is_list = isinstance(calls, list) and (has_tools or bool(calls))
    return calls if is_list and all(map(_is_call, calls)) else None


def _is_call(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and function.keys() - {"id", "type"} == {
        "name",
        "arguments",
    }


def turn_of_calls(calls: list[Any], name: str) -> Message:
    """Returns the assistant's turn that makes a field's calls. If there are none, it says `[]`."""
    return _message(
        {"role": "assistant", "content": "" if calls else "[]", "tool_calls": calls}, name
    )


def read_turns(record: Record, name: str, role_of_text: str) -> list[Message]:
    """Returns a field's turns as OpenAI's messages. Plain text is one turn."""
    given = record.value(name)
    turns = unfolded(given)
    turns = [turns] if is_turn(turns) else turns
    if isinstance(given, str) and not is_turn_list(turns):
        return [{"role": role_of_text, "content": record.text(name)}]
    if not (isinstance(turns, list) and turns):
        raise BadRowError(f"the field {name!r} has no turns. Give a list, as in [{_EXAMPLE}].")
    return [_message(turn, f"{name}.{number}") for number, turn in enumerate(turns)]


def read_options(record: Record, *, as_given: bool) -> dict[str, Any]:
    """Returns the fields of a row that its chat template is given as well."""
    options = {x: _json_field(record, x, list) for x in ("tools", "documents") if record.has(x)}
    if record.has("chat_template_kwargs"):
        options |= _json_field(record, "chat_template_kwargs", dict)
    if not as_given:
        _refuse_media(record.fields, "has")
        tools = options.get("tools") or []
        if not isinstance(tools, list):
            raise BadRowError(
                "the tools of its chat_template_kwargs are no list. Write them as one."
            )
        if record.has("functions"):  # OpenAI's older form
            functions = _json_field(record, "functions", list)
            added = [as_openais(x) if "name" in x else x for x in functions if isinstance(x, dict)]
            if len(added) < len(functions):
                raise BadRowError(
                    "the field 'functions' has no definitions. Write them as objects."
                )
            tools = tools + [x for x in added if x not in tools]
        options["tools"] = [_tool(_unfolded_text(tool)) for tool in tools]
    return {name: value for name, value in options.items() if value != []}


def _tool(tool: Any) -> Any:
    """Returns a definition whose schema is an object, also where a table has it as JSON text."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _tool(tool["function"])}
    renamed = {("parameters" if key == "input_schema" else key): x for key, x in tool.items()}
    return {key: _unfolded_text(x) if key == "parameters" else x for key, x in renamed.items()}


def _unfolded_text(value: Any) -> Any:
    return unfolded(value.strip()) if isinstance(value, str) else value


def _json_field(record: Record, name: str, kind: type) -> Any:
    value = _unfolded_text(record.value(name))
    if not isinstance(value, kind):
        raise BadRowError(f"the field {name!r} is no JSON {kind.__name__}. Write it as one.")
    return _plain(value, name)


def _message(turn: Any, place: str) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRowError(f"the turn {place} is no object. Write it as {_EXAMPLE}.")
    # A table gives every turn every key, with null where it has none.
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise BadRowError(f"the turn {place} has the role {speaker!r}. {suggest(speaker, _ROLES)}")
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    content = content or rest.pop("refusal", content)
    _refuse_media(rest, f"the turn {place} has")
    calls = _calls(rest, place)
    if speaker in _CALLERS and not calls:
        content, calls = _spoken_calls(content, place)
    if content is None and not calls:
        raise BadRowError(f"the turn {place} has no content. Write it as {_EXAMPLE}.")
    is_empty_result = content == [] and _ROLES[speaker] == "tool"
    said = _content("[]" if is_empty_result else content, place)
    if GIVEN in rest and not _is_given_content(rest[GIVEN]):
        raise BadRowError(f"the turn {place} has the key {GIVEN!r}, which is reserved. Rename it.")
    if calls := calls + said.pop("tool_calls", []):
        rest["tool_calls"] = calls
    if rest and is_marked_turn(rest, place) and rest.get("weight") != 0:
        rest["weight"] = 0
    return {"role": _ROLES[speaker], **said, **(rest and _plain(rest, place))}


def _calls(turn: Message, place: str) -> list[Message]:
    """Take a turn's calls out of it. One that is in both of OpenAI's forms counts once."""
    newer, older = (turn.pop(key, None) for key in ("tool_calls", "function_call"))
    calls = _read_calls(newer, place) if newer else []
    functions = [call["function"] for call in calls]
    more = _read_calls(older, place) if older else []
    return calls + [call for call in more if call["function"] not in functions]


def _read_calls(given: Any, place: str) -> list[Message]:
    """Returns one call or several, which may be written out as JSON, as `tool_calls`."""
    calls = _unfolded_text(given)
    return [
        _call(_unfolded_text(x), place) for x in (calls if isinstance(calls, list) else [calls])
    ]


def _call(call: Any, place: str) -> Message:
    if not (isinstance(call, Mapping) and "function" in call):
        call = as_openais(call)
    name = call["function"].get("name") if isinstance(call["function"], Mapping) else None
    if not (isinstance(name, str) and name.strip()):
        raise BadRowError(f"a tool call of the turn {place} has no name. Give name and arguments.")
    return dict(call)


def _spoken_calls(content: Any, place: str) -> tuple[str, list[Message]]:
    """ShareGPT has calls as a turn's text, after any reasoning."""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        reasoning, closing, calls = content.rpartition(CLOSING)
        return reasoning + closing, _read_calls(calls, place)
    return "", _read_calls(content, place)


def _content(content: Any, place: str) -> Message:
    """Returns a turn's `content` as text, and the other keys that its parts give."""
    if isinstance(content, list) and all(map(_is_part, content)):
        return _from_parts(content, place)
    if isinstance(content, list | dict):  # a tool's result
        text = as_text(place, to_json(content))
        return {"content": text, GIVEN: {"json": json.loads(text)}}
    return {"content": "" if content is None else as_text(place, content)}


def _is_given_content(value: Any) -> bool:
    """Whether it is as `_content` writes it: a cached row's turns are read again."""
    if not isinstance(value, dict):
        return False
    texts = value.get("texts", [])
    return isinstance(texts, list) and all(isinstance(text, str) for text in texts)


def _is_part(value: Any) -> bool:
    """A tool's result may be a list of objects that have a `type` of their own."""
    if not (isinstance(value, Mapping) and isinstance(kind := value.get("type"), str)):
        return False
    is_known = kind in (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, "tool_result", "file")
    return is_known or kind in value or any(medium in kind for medium in _MEDIA)


def _from_parts(parts: list[Mapping[str, Any]], place: str) -> Message:
    texts, reasoning, calls = [], [], []
    for part in parts:
        if part["type"] in _TEXT_PARTS:
            texts.append(_part_text(part, place))
        elif part["type"] in _REASONING_PARTS:
            reasoning.append(_part_text(part, place))
        elif part["type"] == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input")}
            calls += _read_calls({"id": part.get("id"), **as_openais(function)}, place)
        elif part["type"] == "tool_call":
            calls += _read_calls(part.get("value") or part.get("tool_call"), place)
        else:
            raise BadRowError(f"the turn {place} has {part['type']!r} content. Give only text.")
    said: Message = {"content": "".join(texts), "tool_calls": calls}
    if len(texts) > 1:
        said[GIVEN] = {"texts": texts}
    if reasoning:
        said["reasoning_content"] = "".join(reasoning)
    return said


def _part_text(part: Mapping[str, Any], place: str) -> str:
    for key in ("text", "value", "content", part["type"]):
        if part.get(key) is not None:
            return as_text(place, part[key])
    raise BadRowError(f"a part of the turn {place} has no 'text'. Give it one.")


def _refuse_media(fields: Mapping[str, Any], subject: str) -> None:
    for name in _MEDIA:
        if isinstance(given := fields.get(name), list | dict) and given:
            raise BadRowError(f"{subject} {name!r}, which the model is not shown. Give only text.")


def _plain(value: Any, place: str) -> Any:
    """With numbers as numbers, which a template writes without quotes."""
    text = to_json(value)
    if not is_valid_unicode(text):
        raise BadRowError(f"the field {place!r} is not valid Unicode. Save the file as UTF-8.")
    return json.loads(text)
