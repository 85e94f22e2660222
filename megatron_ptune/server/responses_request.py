"""The body of /v1/responses, and the chat that it stands for. No state is kept between requests."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from megatron_ptune.server.api_errors import refusal
from megatron_ptune.server.openai_requests import (
    MAX_ITEMS,
    MAX_TOOLS,
    ChatBody,
    Function,
    JsonSchema,
    NamedFormat,
    Only,
    SamplingBody,
    StreamOptions,
    Strict,
    Tokens,
)

CHAT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
"""The chat's parameters that have another name here."""

_Parts = Annotated[list[dict[str, Any]], Field(max_length=MAX_ITEMS)]
_NO_STATE = "is not supported, since nothing is stored. Send the whole conversation as input"


class _Item(BaseModel):
    """Clients send back the `id` and `status` that an item came with, which say nothing."""

    model_config = ConfigDict(extra="ignore", strict=True)


class MessageItem(_Item):
    """A turn's text."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Parts


class CallItem(_Item):
    """A call that the assistant has made."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(_Item):
    """The result of a call."""

    type: Literal["function_call_output"]
    call_id: str
    output: str | _Parts


class ReasoningItem(_Item):
    """The reasoning before one of the assistant's turns."""

    type: Literal["reasoning"]
    content: _Parts | None = None


class FunctionTool(Function):
    """A function that the model may call."""

    type: Literal["function"]


class NamedFunction(Strict):
    """A `tool_choice` of one function."""

    type: Literal["function"]
    name: str


class SchemaText(JsonSchema):
    """A format that binds the answer to a JSON schema."""

    type: Literal["json_schema"]


class TextOptions(Strict):
    """The format of the answer."""

    format: SchemaText | NamedFormat | None = Field(None, discriminator="type")
    verbosity: Annotated[Any, Only("medium")] = None


class ReasoningOptions(Strict):
    """How much to reason. All of the reasoning comes back, so there is no summary."""

    effort: str | None = None
    summary: str | None = None


_Items = list[MessageItem | CallItem | ResultItem | ReasoningItem]


class ResponsesBody(SamplingBody):
    """A request to /v1/responses."""

    input: str | Annotated[_Items, Field(max_length=MAX_ITEMS, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Tokens | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream_options: StreamOptions | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    background: Annotated[Any, Only(False)] = None
    previous_response_id: Annotated[Any, Only(problem=_NO_STATE)] = None
    conversation: Annotated[Any, Only(problem=_NO_STATE)] = None

    def as_chat(self) -> ChatBody:
        """Returns the chat that asks the same."""
        choice, form = self.tool_choice, self.text and self.text.format
        chat: dict[str, Any] = {name: getattr(self, name) for name in SamplingBody.model_fields}
        chat |= {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested("function", tool) for tool in self.tools or ()],
            "tool_choice": _nested("function", choice) if isinstance(choice, Strict) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _nested("json_schema", form)
            if isinstance(form, SchemaText)
            else form,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatBody.model_validate(chat)

    def _messages(self) -> list[dict[str, Any]]:
        """A turn of the assistant's is several items here: its reasoning, its text, its calls."""
        given = self.input
        items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
        turns: list[dict[str, Any]] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for item in items:
            if isinstance(item, ResultItem):
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                turns.append({"role": item.role, "content": item.content})
            else:
                if not turns or turns[-1]["role"] != "assistant" or _starts_anew(item, turns[-1]):
                    turns.append({"role": "assistant", "content": ""})
                _add_to_turn(item, turns[-1])
        if len(turns) > MAX_ITEMS:
            raise refusal("input", f"has more than {MAX_ITEMS:,} turns. Send fewer.")
        return turns


def _starts_anew(item: MessageItem | CallItem | ReasoningItem, turn: dict[str, Any]) -> bool:
    return not isinstance(item, CallItem) and bool(turn["content"])


def _add_to_turn(item: MessageItem | CallItem | ReasoningItem, turn: dict[str, Any]) -> None:
    if isinstance(item, MessageItem):
        turn["content"] = item.content
    elif isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    elif item.content:
        turn["reasoning_content"] = "".join(str(part.get("text", "")) for part in item.content)


def _nested(kind: str, flat: BaseModel) -> dict[str, Any]:
    """Returns an object as a chat has it, with all but its type under that type's name."""
    inner = flat.model_dump(by_alias=True, exclude_unset=True, exclude={"type"})
    return {"type": kind, kind: inner}
