"""Scored tokens in OpenAI's two forms."""

from collections.abc import Sequence
from itertools import accumulate

from megatron_ptune.inference.step_output import ScoredToken
from megatron_ptune.server.openai_responses import (
    ChatLogprobs,
    ChatTokenLogprob,
    CompletionLogprobs,
    TokenLogprob,
)
from megatron_ptune.tokenization.token_bytes import token_bytes
from megatron_ptune.tokenization.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's, since JSON has no infinity


class TokenSpeller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = dict(enumerate(token_bytes(tokenizer)))
        self._bytes |= {id_: name.encode() for name, id_ in tokenizer.special_ids.items()}
        self.decode = tokenizer.decode

    def for_completion(
        self, tokens: Sequence[ScoredToken], top: int, offset: int, *, starts_prompt: bool
    ) -> CompletionLogprobs:
        """`offset` is the first token's in the text. Nothing predicts a prompt's first token."""
        logprobs = CompletionLogprobs(
            tokens=[self._text(token.id) for token in tokens],
            token_logprobs=[max(token.logprob, _IMPOSSIBLE) for token in tokens],
            top_logprobs=[self._by_text(token, top) for token in tokens],
            text_offset=list(accumulate(map(self.characters, tokens), initial=offset))[:-1],
        )
        if starts_prompt:
            logprobs.token_logprobs[0] = logprobs.top_logprobs[0] = None
        return logprobs

    def for_chat(self, tokens: Sequence[ScoredToken], top: int) -> ChatLogprobs:
        return ChatLogprobs(
            content=[
                ChatTokenLogprob(
                    **dict(self._entry(token.id, token.logprob)),
                    top_logprobs=[self._entry(*pair) for pair in token.likeliest[:top]],
                )
                for token in tokens
            ]
        )

    def characters(self, token: ScoredToken) -> int:
        """A character counts in the token that has its first byte."""
        return sum(byte >> 6 != 0b10 for byte in self._bytes.get(token.id, b""))

    def _by_text(self, token: ScoredToken, top: int) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stands."""
        by_text: dict[str, float] = {}
        for id_, logprob in [*token.likeliest[:top], (token.id, token.logprob)]:
            by_text.setdefault(self._text(id_), max(logprob, _IMPOSSIBLE))
        return by_text

    def _entry(self, id_: int, logprob: float) -> TokenLogprob:
        piece = list(self._bytes.get(id_, b""))
        return TokenLogprob(token=self._text(id_), logprob=max(logprob, _IMPOSSIBLE), bytes=piece)

    def _text(self, id_: int) -> str:
        """Part of a character is written as OpenAI writes it."""
        piece = self._bytes.get(id_, b"")
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
