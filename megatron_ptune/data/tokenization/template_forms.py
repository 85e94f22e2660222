"""The forms in which a chat template reads roles, parts, tools, calls and results.

Templates differ: one wants a call's arguments as an object and the next as text, and either may
write the other form without complaint, in quotes or as Python prints it. Rendering a few stand-in
turns shows which form a template wants.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from megatron_ptune.data.tokenization.jinja_client import (
    RunawayTemplateError,
    TemplateError,
    render_template,
)
from megatron_ptune.data.tokenization.reasoning import given_reasoning
from megatron_ptune.utils.text_files import is_valid_unicode

Message = dict[str, Any]
Options = Mapping[str, Any]

GIVEN = "given_content"
"""A turn's key for the several texts, or the JSON value, that its `content` was made of."""

STAND_IN = "standin8c41"
QUESTION = {"role": "user", "content": "Why?"}
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
_SCHEMA_KEYS = ("parameters", "description")


def template_context(
    messages: Sequence[Message], options: Options, asks: bool = False
) -> dict[str, Any]:
    """Returns the variables that transformers gives a chat template."""
    ours = {"messages": messages, "add_generation_prompt": asks}
    return {"tools": None, "documents": None, **options, **ours}


def as_openais(function: Message) -> Message:
    """Returns a function's definition, or its call, as an item of `tools` or of `tool_calls`."""
    return {"type": "function", "function": function}


def stand_in_function(name: str) -> Message:
    """Returns the definition of a tool with which to probe a template."""
    text = {"type": "string", "description": "A text."}
    schema = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    return {"name": name, "description": "Does it.", "parameters": schema}


class TemplateForms:
    """The forms that a template wants, each found when first needed. Raises TemplateError."""

    def __init__(self, source: str, options: Options) -> None:
        self._source, self._options = source, options
        self.reads_parts = cache(self._reads_parts)
        self.reads_results = cache(self._reads_results)

    def adapted(
        self, messages: Sequence[Message], options: Options
    ) -> tuple[list[Message], Options]:
        """Returns the same conversation, in the template's forms."""
        turns = list(map(self._turn, messages))
        if any("tool_calls" in x or x["role"] == "tool" for x in turns) and self.needs_ids:
            turns = self._with_ids(turns)
        if options.get("tools"):
            options = {**options, "tools": list(map(self._tool, options["tools"]))}
        return turns, options

    @cached_property
    def knows_developer(self) -> bool:
        """Whether it has words for that role. One that prints any role has never seen it."""
        turn = {"role": "developer", "content": STAND_IN}
        is_named = re.search("[\"']developer[\"']", self._source) is not None
        return is_named and STAND_IN in self._text([turn, QUESTION])

    def needs_parts(self, role: str) -> bool:
        """Whether even one text must be a list of parts, as for some models for images."""
        return not self._reads_plain_text and self.reads_parts(role, 1)

    @cached_property
    def _reads_plain_text(self) -> bool:
        return STAND_IN in self._text([{"role": "user", "content": STAND_IN}])

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        arguments = {"text": STAND_IN}
        from_object = self._call_text(arguments)
        if STAND_IN in from_object and str(arguments) not in from_object:
            return False
        return json.dumps(arguments) in self._call_text(json.dumps(arguments))

    @cached_property
    def needs_ids(self) -> bool:
        return self._refuses_id(None)

    @cached_property
    def reads_openai_tools(self) -> bool:
        return STAND_IN in self._text([QUESTION], [as_openais(stand_in_function(STAND_IN))])

    @cached_property
    def reads_bare_tools(self) -> bool:
        return STAND_IN in self._text([QUESTION], [stand_in_function(STAND_IN)])

    @cached_property
    def writes_calls(self) -> bool:
        return STAND_IN in self._call_text(self._arguments({"text": STAND_IN}))

    @cached_property
    def _needs_short_ids(self) -> bool:
        return self._refuses_id("call_0123456789")

    def _turn(self, given: Message) -> Message:
        turn = {key: value for key, value in given.items() if key not in (GIVEN, "weight")}
        if turn["role"] == "developer" and not self.knows_developer:
            turn["role"] = "system"
        turn["content"] = self._content(turn["role"], turn["content"], given.get(GIVEN))
        reasoning = given_reasoning(turn)
        if reasoning is not None:  # under the names that transformers adds
            turn = {"thinking": reasoning, **turn, "reasoning_content": reasoning}
        if "tool_calls" in turn:
            turn["tool_calls"] = list(map(self._call, turn["tool_calls"]))
        return turn

    def _content(self, role: str, text: str, given: Options | None) -> Any:
        if given and "json" in given and role == "tool":
            return given["json"] if self.reads_results(isinstance(given["json"], list)) else text
        texts = given.get("texts") if given else None
        if texts and self.reads_parts(role):
            return _parts(texts)
        return _parts([text]) if self.needs_parts(role) else text

    def _call(self, call: Message) -> Message:
        function = call["function"]
        given = function.get("arguments", function.get("parameters"))
        others = {key: value for key, value in function.items() if key != "parameters"}
        return call | {"function": others | {"arguments": self._arguments(given)}}

    def _arguments(self, given: Any) -> Any:
        given = {} if given in (None, "") else given
        if self.wants_arguments_as_text:
            return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        if not isinstance(given, str):
            return given
        with suppress(ValueError, RecursionError):
            parsed = json.loads(given)
            is_text = isinstance(parsed, str)
            if not is_text and is_valid_unicode(json.dumps(parsed, ensure_ascii=False)):
                return parsed
        raise TemplateError(f"needs a call's arguments as JSON, not {given[:40]!r}")

    def _tool(self, tool: Any) -> Any:
        """What is no function's definition, such as a built-in tool, stays as it is."""
        if not isinstance(tool, Mapping):
            return tool
        if "function" in tool:
            is_readable = self.reads_openai_tools or not self.reads_bare_tools
            return tool if is_readable else tool["function"]
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool
        is_function = any(key in tool for key in _SCHEMA_KEYS) or not self.reads_bare_tools
        if is_function and self.reads_openai_tools:
            return as_openais({key: value for key, value in tool.items() if key != "type"})
        return tool

    def _with_ids(self, turns: list[Message]) -> list[Message]:
        """A result without an id is that of the first call which still waits for one."""
        waiting: list[Message] = []
        count = 0
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                count += 1
                call["id"] = self._id(call.get("id") or f"call{count:05}")
            if "tool_calls" in turn:
                waiting = list(turn["tool_calls"])
            elif turn["role"] == "tool" and turn.get("tool_call_id"):
                turn["tool_call_id"] = self._id(turn["tool_call_id"])
                waiting = [call for call in waiting if call["id"] != turn["tool_call_id"]]
            elif turn["role"] == "tool" and waiting:
                named = [call for call in waiting if call["function"]["name"] == turn.get("name")]
                call = (named or waiting)[0]
                waiting.remove(call)
                turn["tool_call_id"] = call["id"]
        return turns

    def _id(self, given: Any) -> Any:
        """Mistral's templates take only nine letters and digits."""
        if _SHORT_ID.fullmatch(str(given)) or not self._needs_short_ids:
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:9]

    def _refuses_id(self, id_: str | None) -> bool:
        arguments = self._arguments({})
        return bool(self._call_text(arguments)) and not self._call_text(arguments, id_=id_)

    def _reads_results(self, as_list: bool) -> bool:
        """Whether it writes out a result that is an object, or a list, and not as Python would."""
        member = {"value": STAND_IN}
        text = self._call_text(self._arguments({}), result=[member] if as_list else member)
        return STAND_IN in text and str(member) not in text

    def _reads_parts(self, role: str, count: int = 2) -> bool:
        """Whether it writes the texts of that many parts, in a turn of that role."""
        texts = [f"{STAND_IN}{number}" for number in range(count)]
        turn = {"role": role, "content": _parts(texts)}
        question = {"role": "user", "content": _parts(["Why?"])}
        others = {"user": [turn], "system": [turn, question], "developer": [turn, question]}
        text = self._text(others.get(role, [question, turn]))
        is_printed_whole = re.search(f"[\"']text[\"']: ?[\"']{STAND_IN}", text)
        return all(x in text for x in texts) and not is_printed_whole

    def _call_text(
        self, arguments: Any, id_: str | None = "call00001", result: Any = "Done."
    ) -> str:
        call = as_openais({"name": "act", "arguments": arguments})
        outcome = {"role": "tool", "name": "act", "content": result}
        if id_ is not None:
            call["id"] = outcome["tool_call_id"] = id_
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        tool = self._tool(as_openais(stand_in_function("act")))
        return self._text([QUESTION, calling, outcome], [tool])

    def _text(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        """Returns the messages as they are rendered, or nothing if the template refuses them."""
        options = {**self._options, "tools": tools}
        try:
            return render_template(self._source, template_context(messages, options))
        except RunawayTemplateError:
            raise
        except TemplateError:
            return ""


def _parts(texts: Sequence[str]) -> list[Message]:
    return [{"type": "text", "text": text} for text in texts]
