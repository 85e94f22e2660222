"""A request while the engine works on it: written a token a step, or scored in one."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from megatron_ptune.batching.packing import NO_KEYS, Packer, Placed, common_length
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.data.rows import TokenIds
from megatron_ptune.inference.requests import FinishReason, Generation, Request
from megatron_ptune.inference.sampling import SamplingState
from megatron_ptune.kernels.padded_attention import Indices
from megatron_ptune.tokenization.tokenizer import Tokenizer


class Sequence(ABC):
    def __init__(self, request: Request, options: InferenceConfig) -> None:
        self.request, self._options = request, options
        self.result: Generation | None = None
        self.placed: Placed | None = None
        """None until the question is in the cache."""
        self.own_slots: Indices = NO_KEYS
        """Those to release at the end, which a shared prefix's are not."""

    @property
    def tokens_to_compute(self) -> int:
        return len(self.request.question) if self.placed is None else 1

    @abstractmethod
    def pack(self, packer: Packer) -> None:
        """Add this step's tokens after the question, and ask for the states that are needed."""

    def extend(self, packer: Packer, ids: TokenIds, after: Placed) -> Placed:
        whole = packer.add_text(ids, after)
        self.own_slots = np.append(self.own_slots, whole.keys[len(after) :])
        return whole


class DecodeSequence(Sequence):
    def __init__(
        self,
        request: Request,
        options: InferenceConfig,
        tokenizer: Tokenizer,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(request, options)
        self._tokenizer, self._generator = tokenizer, generator
        self._given: list[int] = [id_ for id_ in request.question.text.tolist() if id_ >= 0]
        self._tokens: list[int] = []
        self._logprobs: list[float] = []

    def pack(self, packer: Packer) -> None:
        assert self.placed is not None
        if self._tokens:
            earlier = Placed.cached(self.placed.keys, self.placed.source)
            self.placed = self.extend(packer, np.array(self._tokens[-1:], np.int32), earlier)
        packer.add_outputs(self.placed, np.array([len(self.placed) - 1]))

    def draw(self) -> SamplingState:
        may_end = len(self._tokens) >= self._options.min_tokens_to_generate
        forbidden = () if may_end else self.request.end_tokens
        return SamplingState(self._given + self._tokens, forbidden, self._generator)

    def accept(self, token: int, logprob: float) -> None:
        request = self.request
        self._tokens.append(token)
        self._logprobs.append(logprob)
        if token in request.end_tokens:
            self._finish(self._text(self._tokens[:-1]), "eos")
        elif (text := self._text_before_an_end_string()) is not None:
            self._finish(text, "stop")
        elif len(self._tokens) == request.max_tokens:
            self._finish(self._text(self._tokens), "length")

    def _text_before_an_end_string(self) -> str | None:
        least, ends = self._options.min_tokens_to_generate, self.request.end_strings
        if not ends or len(self._tokens) <= least:
            return None
        text, protected = self._text(self._tokens), len(self._text(self._tokens[:least]))
        starts = [text.find(end, max(0, protected - len(end) + 1)) for end in ends]
        return text[: min(s for s in starts if s >= 0)] if max(starts) >= 0 else None

    def _text(self, tokens: list[int]) -> str:
        # Decoded after the last given token, because SentencePiece drops a text's first space.
        decode, last = self._tokenizer.decode, self._given[-1:]
        joined, lead = decode(last + tokens), decode(last)
        return joined[len(lead) :] if joined.startswith(lead) else decode(tokens)

    def _finish(self, text: str, reason: FinishReason) -> None:
        request = self.request
        if request.task is not None:
            text = (text.removesuffix(request.tail) if reason == "eos" else text).strip()
        logprobs = self._logprobs if self._options.compute_logprob else None
        self.result = Generation(
            text, self._tokens, reason, logprobs, None, request.question.truncated
        )


class ScoreSequence(Sequence):
    """Scores every choice whole, its end token included. Their common starts are computed once."""

    def pack(self, packer: Packer) -> None:
        assert self.placed is not None
        given, previous, previous_ids = len(self.placed), self.placed, np.empty(0, np.int32)
        for _, ids in self._in_token_order():
            shared = common_length([ids[:-1], previous_ids])
            previous = self.extend(packer, ids[shared:-1], previous.start(given + shared))
            previous_ids = ids[:-1]
            packer.add_outputs(previous, np.arange(given - 1, len(previous)))

    def labels(self) -> TokenIds:
        return np.concatenate([ids for _, ids in self._in_token_order()])

    def accept(self, logprobs: list[float]) -> None:
        """`logprobs` are those of `labels`."""
        choices, own, start = self.request.question.choices, {}, 0
        for choice, ids in self._in_token_order():
            own[choice], start = logprobs[start : start + len(ids)], start + len(ids)
        totals = torch.tensor([sum(own[choice]) for choice in choices], dtype=torch.float64)
        probabilities = dict(zip(choices, totals.softmax(0).tolist(), strict=True))
        best = max(probabilities, key=probabilities.__getitem__)
        self.result = Generation(
            best,
            choices[best].tolist(),
            "choice",
            own[best] if self._options.compute_logprob else None,
            probabilities,
            self.request.question.truncated,
        )

    def _in_token_order(self) -> list[tuple[str, TokenIds]]:
        return sorted(self.request.question.choices.items(), key=lambda item: item[1].tolist())
