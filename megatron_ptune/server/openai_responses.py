"""The bodies that the routes answer with. A stream's chunks are parts of them."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from typing_extensions import TypedDict  # pydantic takes typing's only from Python 3.12


def _is_none(value: object) -> bool:
    return value is None


class Usage(BaseModel):
    """The tokens that a request has read and written."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(BaseModel):
    """The log-probabilities of a completion's tokens, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TokenLogprob(TypedDict):
    """A token with its log-probability, as a plain dictionary: a reply may have a million."""

    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TokenLogprob):
    """A token of a chat's answer, with the likeliest in its place."""

    top_logprobs: list[TokenLogprob]


class ChatLogprobs(BaseModel):
    """The log-probabilities of the tokens of a chat's answer."""

    content: list[ChatTokenLogprob]


class Choice(BaseModel):
    """One of a request's answers, with what a task adds to OpenAI's fields."""

    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    probabilities: dict[str, float] | None = None
    entities: list[dict[str, Any]] | None = None
    truncated: bool | None = None


class CompletionChoice(Choice):
    """One answer to a prompt."""

    text: str
    logprobs: CompletionLogprobs | None


class FunctionCall(BaseModel):
    """A function's name, and its arguments as JSON text. Later chunks have only more of those."""

    name: str | None = Field(default=None, exclude_if=_is_none)
    arguments: str


class ToolCall(BaseModel):
    """One of a turn's calls. In a stream, only its first chunk has the id and the type."""

    index: int
    id: str | None = Field(default=None, exclude_if=_is_none)
    type: Literal["function"] | None = Field(default=None, exclude_if=_is_none)
    function: FunctionCall


class Message(BaseModel):
    """The assistant's turn, or in a stream a part of it."""

    role: Literal["assistant"] | None
    """In a stream, only a choice's first chunk has it."""
    content: str | None
    """None for a turn that has only calls."""
    reasoning_content: str | None = Field(default=None, exclude_if=_is_none)
    tool_calls: list[ToolCall] | None = Field(default=None, exclude_if=_is_none)


class ChatChoice(Choice):
    """One answer to a chat."""

    message: Message
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice):
    """What one chunk of a stream adds to an answer to a chat."""

    delta: Message
    logprobs: ChatLogprobs | None


class Reply(BaseModel):
    """The fields that the replies to completions and chats share."""

    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | None


class Completion(Reply):
    """A reply of /v1/completions, or a chunk of one."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class ChatCompletion(Reply):
    """A reply of /v1/chat/completions."""

    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatCompletionChunk(Reply):
    """A chunk of a streamed reply of /v1/chat/completions."""

    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]


class Embedding(BaseModel):
    """The vector of one text, as numbers or in base64."""

    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    truncated: bool


class Embeddings(BaseModel):
    """A reply of /v1/embeddings."""

    object: Literal["list"] = "list"
    model: str
    system_fingerprint: str
    data: list[Embedding]
    usage: Usage


class ModelCard(BaseModel):
    """A task or the backbone, with the fields of its rows."""

    object: Literal["model"] = "model"
    id: str
    created: int
    owned_by: str = "megatron-ptune"
    system_fingerprint: str
    max_model_len: int
    fields: list[str]


class ModelList(BaseModel):
    """A reply of /v1/models."""

    object: Literal["list"] = "list"
    data: list[ModelCard]


class Health(BaseModel):
    """A reply of /health."""

    status: Literal["ok"] = "ok"
