"""A request while the engine works on it: decoded a token a step, or scored in one."""

from collections.abc import Hashable
from itertools import islice

import numpy as np
import torch

from megatron_ptune.batching.packing import NO_KEYS, PackedSequence, Packer
from megatron_ptune.data.rows import NO_TOKENS, TokenIds
from megatron_ptune.inference.requests import Request
from megatron_ptune.inference.sampling import SamplingState
from megatron_ptune.inference.token_rules import logits_processors
from megatron_ptune.kernels.attention.plan import Indices
from megatron_ptune.specs.generation_result import FinishReason, Generation
from megatron_ptune.tokenization.detokenizer import Detokenizer
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.prefixes import common_length


class SequenceState:
    def __init__(self, request_id: Hashable, request: Request) -> None:
        self.request_id, self.request = request_id, request
        self.result: Generation | None = None
        self.packed: PackedSequence | None = None
        """None until its prefill."""
        self.slots: Indices = NO_KEYS
        """Those of the KV cache to free at the end, which a shared prefix's are not."""

    @property
    def tokens_to_compute(self) -> int:
        return len(self.request.input) if self.packed is None else 1

    @property
    def last_token(self) -> int | None:
        return None

    def extend(self, packer: Packer, ids: TokenIds, after: PackedSequence) -> PackedSequence:
        whole = packer.add_text(ids, after)
        self.slots = np.append(self.slots, whole.keys[len(after) :])
        return whole


class DecodeSequence(SequenceState):
    def __init__(
        self,
        request_id: Hashable,
        request: Request,
        tokenizer: Tokenizer,
        generator: torch.Generator | None,
        device: torch.device,
    ) -> None:
        super().__init__(request_id, request)
        self._params, self._generator = request.params, generator
        self._given: list[int] = [id_ for id_ in request.input.text.tolist() if id_ >= 0]
        self._processors = logits_processors(self._params, len(self._given), device)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._detokenizer = Detokenizer(tokenizer, self._given)
        self._protected = 0
        """The characters of the first `min_tokens`, within which no stop string counts."""

    @property
    def last_token(self) -> int | None:
        return self._tokens[-1] if self._tokens else None

    def pack(self, packer: Packer) -> None:
        """Add the token that the last step drew, if any, and ask for the last state."""
        assert self.packed is not None
        if self._tokens:
            earlier = PackedSequence.cached(self.packed.keys, self.packed.source)
            self.packed = self.extend(packer, np.array(self._tokens[-1:], np.int32), earlier)
        packer.add_outputs(self.packed, np.array([len(self.packed) - 1]))

    def sampling_state(self) -> SamplingState:
        may_stop = len(self._tokens) >= self._params.min_tokens
        forbidden = () if may_stop else self._params.stop_tokens
        seen = self._given + self._tokens
        return SamplingState(self._params, seen, forbidden, self._generator, self._processors)

    def accept(self, token: int, logprob: float) -> None:
        self._tokens.append(token)
        self._logprobs.append(logprob)
        if token in self._params.stop_tokens:
            self._finish(self._detokenizer.text, "eos")
            return
        self._detokenizer.add(token)
        if (text := self._text_before_a_stop_string()) is not None:
            self._finish(text, "stop")
        elif len(self._tokens) >= self._params.max_tokens:
            self._finish(self._detokenizer.text, "length")

    def _text_before_a_stop_string(self) -> str | None:
        stops = self._params.stop_strings
        if not stops:
            return None
        text = self._detokenizer.text
        if len(self._tokens) <= self._params.min_tokens:
            self._protected = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))
            return None
        starts = [text.find(stop, max(0, self._protected - len(stop) + 1)) for stop in stops]
        found = [start for start in starts if start >= 0]
        return text[: min(found)] if found else None

    def _finish(self, text: str, reason: FinishReason) -> None:
        request = self.request
        if reason == "eos":
            text = text.removesuffix(request.tail)
        if request.task is not None:
            text = text.strip().removeprefix(request.head).lstrip()
        self.result = Generation(
            text=text,
            tokens=self._tokens,
            finish_reason=reason,
            logprobs=self._logprobs if self._params.logprobs else None,
            truncated=request.input.truncated,
        )


class ScoreSequence(SequenceState):
    """Scores every choice whole, its end token included. Shared prefixes are computed once."""

    def __init__(self, request_id: Hashable, request: Request) -> None:
        super().__init__(request_id, request)
        self._in_token_order = sorted(request.input.choices.items(), key=lambda x: x[1].tolist())
        self.labels: TokenIds = np.concatenate([ids for _, ids in self._in_token_order])

    def pack(self, packer: Packer) -> None:
        assert self.packed is not None
        given, previous, previous_ids = len(self.packed), self.packed, NO_TOKENS
        for _, ids in self._in_token_order:
            shared = common_length([ids[:-1], previous_ids])
            previous = self.extend(packer, ids[shared:-1], previous.prefix(given + shared))
            previous_ids = ids[:-1]
            packer.add_outputs(previous, np.arange(given - 1, len(previous)))

    def accept(self, logprobs: list[float]) -> None:
        """`logprobs` are those of `labels`."""
        choices, remaining = self.request.input.choices, iter(logprobs)
        by_choice = {
            choice: list(islice(remaining, len(ids))) for choice, ids in self._in_token_order
        }
        totals = torch.tensor([sum(by_choice[choice]) for choice in choices], dtype=torch.float64)
        probabilities = dict(zip(choices, totals.softmax(0).tolist(), strict=True))
        best = max(probabilities, key=probabilities.__getitem__)
        self.result = Generation(
            text=best,
            tokens=choices[best].tolist(),
            finish_reason="choice",
            logprobs=by_choice[best] if self.request.params.logprobs else None,
            probabilities=probabilities,
            truncated=self.request.input.truncated,
        )
