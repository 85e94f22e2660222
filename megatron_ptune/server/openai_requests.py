"""The bodies that the routes take. A parameter that is not here is refused."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import core_schema

_MAX_CHOICES = 128
_MAX_BEAMS = 16
_MAX_LOGPROBS = 20
MAX_ITEMS = 2048
MAX_TOOLS = 128
_MAX_BIASES = 1024
_MAX_DEPTH = 100
_MAX_KEYS = 10_000

TOO_DEEP = f"The body cannot be parsed: it is nested more than {_MAX_DEPTH} deep. Flatten it."


class Only:
    """The type of a parameter that clients send unasked, with a value that changes nothing."""

    def __init__(self, *values: object, problem: str = "is not supported. Leave it out") -> None:
        self._values, self._problem = [None, *values], problem

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, *_: object) -> dict[str, Any]:
        return {"enum": self._values}

    def _check(self, value: object) -> object:
        is_bool = isinstance(value, bool)  # False == 0
        if not any(value == x and is_bool == isinstance(x, bool) for x in self._values):
            raise ValueError(self._problem)
        return value


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Biases = dict[
    Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]
_Empty = Annotated[Any, Only("", [], {})]
Tokens = Annotated[int, Field(ge=0, le=1_000_000)]
_TopLogprobs = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
_SOME = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)
_Texts = Annotated[list[str], _SOME]


class Strict(BaseModel):
    """An object that has no other keys, and whose values are not converted."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class JsonSchema(Strict):
    """A named JSON schema."""

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class SchemaFormat(Strict):
    """A `response_format` that binds the answer to a JSON schema."""

    type: Literal["json_schema"]
    json_schema: JsonSchema


class RegexFormat(Strict):
    """A `response_format` that binds the answer to a regular expression."""

    type: Literal["regex"]
    regex: str = Field(min_length=1)


class NamedFormat(Strict):
    """A `response_format` of free text, or of any JSON object."""

    type: Literal["text", "json_object"]


class StreamOptions(Strict):
    """When a stream reports its usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class _Body(Strict):
    model: str = Field(description="A task's name, or the backbone's.")
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_within_limits(cls, body: Any) -> Any:
        """Limit depth and keys, so that later readers may recurse and list unknown keys."""
        level = [body]
        for _ in range(_MAX_DEPTH + 1):
            nested = [x for x in level if isinstance(x, dict | list)]
            if any(len(x) > _MAX_KEYS for x in nested if isinstance(x, dict)):
                raise ValueError(f"The body has an object of over {_MAX_KEYS:,} keys. Send fewer.")
            level = [x for y in nested for x in (y.values() if isinstance(y, dict) else y)]
        if nested:
            raise ValueError(TOO_DEEP)
        return body


class SamplingBody(_Body):
    """The parameters that all routes for text share."""

    fields: dict[str, Any] | None = Field(None, description="A row, for a task of several fields.")
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: int | None = Field(None, ge=-(2**63), le=2**64)
    stream: bool | None = None
    # These cannot change an answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


class GenerationBody(SamplingBody):
    """The parameters that completions and chats share."""

    max_tokens: Tokens | None = None
    min_tokens: Tokens | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[_Biases, Field(max_length=_MAX_BIASES)] | None = None
    num_beams: int | None = Field(None, ge=1, le=_MAX_BEAMS)
    length_penalty: float | None = Field(None, ge=0, le=10)
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    response_format: SchemaFormat | RegexFormat | NamedFormat | None = Field(
        None, discriminator="type"
    )
    stream_options: StreamOptions | None = None

    @property
    def answer_tokens(self) -> int | None:
        return self.max_tokens

    @property
    @abstractmethod
    def likeliest(self) -> int | None:
        """How many tokens to list in each place; None for no log-probabilities at all."""


class CompletionBody(GenerationBody):
    """A request to /v1/completions."""

    prompt: str | _Texts | _TokenIds | Annotated[list[_TokenIds], _SOME] | None = None
    echo: bool | None = None
    logprobs: _TopLogprobs | None = None
    best_of: Annotated[Any, Only(1)] = None
    suffix: _Empty = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt or ""
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    @property
    def likeliest(self) -> int | None:
        return self.logprobs


class ChatMessage(BaseModel):
    """One turn of a chat. Its other keys, such as `tool_calls`, go to the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(max_length=MAX_ITEMS)] | None = None


class Function(Strict):
    """A function's definition."""

    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    """A function that the model may call."""

    type: Literal["function"]
    function: Function

    @property
    def given(self) -> dict[str, Any]:
        """The tool as a chat template gets it. `strict` is for the grammar alone."""
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


class FunctionName(Strict):
    """The function that a `tool_choice` names."""

    name: str


class NamedTool(Strict):
    """A `tool_choice` of one function."""

    type: Literal["function"]
    function: FunctionName


class ChatBody(GenerationBody):
    """A request to /v1/chat/completions."""

    messages: list[ChatMessage] = Field(max_length=MAX_ITEMS, fail_fast=True)
    max_completion_tokens: Tokens | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: Annotated[Any, Only("medium")] = None
    modalities: Annotated[Any, Only(["text"])] = None
    prediction: dict[str, Any] | None = Field(None, description="It cannot change the answer.")

    @property
    def answer_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs or (0 if self.logprobs else None)


class EmbeddingBody(_Body):
    """A request to /v1/embeddings."""

    input: str | _Texts
    input_type: Literal["query", "document"] = "query"
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Any, Only()] = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input
