"""What a step of the engine has to say of one request."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.data.replies.calls import CallText
from megatron_ptune.data.rows import RawStates
from megatron_ptune.utils.errors import PtuneError


class ScoredToken(NamedTuple):
    """A token that was drawn or scored, with what its request has asked to know of it."""

    id: int
    logprob: float = 0.0
    """The value before penalties and temperature, computed only if some request asks for it."""
    likeliest: Sequence[tuple[int, float]] = ()
    """The ids and log-probabilities of the `top_logprobs` best tokens in its place."""
    state: RawStates | None = None
    objection: PtuneError | None = None
    """Why its answer's grammar cannot go on, as the one rank that follows grammars has found."""
    forced: Sequence[int] = ()
    """Tokens that spell the text which its grammar forces after it."""
    row: int = 0
    """Its place among its microbatch's outputs, if it was drawn."""
    beam: int = 0
    beam_score: float = 0.0
    """In beam search, the beam that it continues, and the score of the two together."""


@dataclass(frozen=True)
class StepOutput:
    """What one step adds to one request's answer."""

    request_id: Hashable
    tokens: Sequence[ScoredToken] = ()
    """The answer's new tokens."""
    text: str = ""
    """If the request streams, what has become certain of the answer's text."""
    prompt_tokens: Sequence[ScoredToken] = ()
    """With `prompt_logprobs`, in its first output: the input's tokens after the first."""
    result: Generation | None = None
    error: PtuneError | None = None
    """A failure that ends this request alone."""
    reasoning: str = ""
    """If the request streams, what has become certain of the answer's reasoning."""
    text_start: int = 0
    """How many characters the model wrote before the answer's text, once there is any."""
    calls: Sequence[CallText] = ()
    """If the request streams, each call so far, with only what is new of its arguments."""
    reused_tokens: int = 0
    """How many of the input's tokens were found in the cache."""
    reasoning_tokens: int = 0
    """With the result, how many of its tokens are reasoning."""

    @property
    def is_last(self) -> bool:
        return self.result is not None or self.error is not None
