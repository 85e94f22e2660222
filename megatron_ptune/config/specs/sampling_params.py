"""How one request is decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Grammar(NamedTuple):
    """What an answer must match."""

    key: str
    """The option that gives it: `json_schema`, `regex` or `tools`."""
    source: str
    """The schema or the regular expression. It is empty if only calls are bound."""
    tail: str
    """The text that the model writes after every answer."""
    frame: str = ""
    """Lark's rules for a reply that may have more than the answer: reasoning, or calls."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's options of decoding, with every default resolved."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    """Zero is greedy."""
    choice_temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """These three are as in OpenAI's protocol."""
    seed: int | None = None
    """With a seed, an input gets the same text whatever else is running."""
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    """These three are as in transformers' beam search."""
    max_draft_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    token_rules: Mapping[str, Any] = field(default_factory=dict)
    """The backbone's own, such as `suppress_tokens`."""
    grammar: Grammar | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    """Of the input's `text`, which must have no virtual token after `first_scored`."""
    first_scored: int = 0
    """The position whose next token is the first to get one."""
    final_states: bool = False
    """Whether each token comes with the state that it was drawn or scored from."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0
