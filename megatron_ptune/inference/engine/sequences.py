"""A request while the engine works on it: decoded step by step, or scored in its prefill."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from megatron_ptune.config.specs.generation_result import FinishReason, Generation
from megatron_ptune.data.replies.reading import Reply
from megatron_ptune.data.rows import NO_TOKENS, TokenIds
from megatron_ptune.data.tokenization.detokenizer import Detokenizer
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.answer_text import AnswerText
from megatron_ptune.inference.engine.grammars import GrammarMatcher
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sampling import SamplingState, logits_processors
from megatron_ptune.inference.engine.step_output import ScoredToken, StepOutput
from megatron_ptune.kernels.attention.plan import Indices
from megatron_ptune.model.batching.packing import PackedSequence, Packer
from megatron_ptune.utils.prefixes import common_length


class SequenceState:
    """A request that the engine has accepted."""

    branches = 1
    """How many continuations of its input it has in the KV cache."""

    def __init__(self, request_id: Hashable, request: Request) -> None:
        self.request_id, self.request = request_id, request
        self.reused_tokens: int | None = None
        """How many tokens it found in the cache when it first ran."""


class DecodeSequence(SequenceState):
    """A request whose answer is generated."""

    choice_tokens = 0

    def __init__(
        self,
        request_id: Hashable,
        request: Request,
        tokenizer: Tokenizer,
        generator: torch.Generator | None,
        device: torch.device,
    ) -> None:
        super().__init__(request_id, request)
        params = request.params
        self.tokens: list[int] = []
        self.draft: list[int] = []
        """A guess at its next tokens, which the coming step verifies."""
        self.forced: list[int] = []
        """The next tokens as far as its grammar leaves no choice of text."""
        self.parents = [0]
        """The branch that each branch continues in the coming step."""
        self._logprobs: list[float] = []
        self._prompt_tokens: list[ScoredToken] = []
        self._seen: list[int] = [id_ for id_ in request.input.decoder_ids.tolist() if id_ >= 0]
        self.matcher = None
        if params.grammar is not None:
            self.matcher = GrammarMatcher(params.grammar, tokenizer, params.stop_tokens)
        self._text = AnswerText(request, self.matcher or Detokenizer(tokenizer, self._seen))
        processors = logits_processors(params, len(self._seen), device)
        self._sampling = SamplingState(
            params, self._seen, (), generator, processors, given=len(self._seen)
        )

    def restart(self) -> None:
        """Forget what only the KV cache could go on from."""
        self.draft = []

    @property
    def step_ids(self) -> list[int]:
        """The tokens that a decoding step reads, for each branch in turn."""
        return [self.tokens[-1], *self.draft]

    @property
    def prefill_ids(self) -> TokenIds:
        """The tokens to prefill: its input, and after a pre-emption its answer so far."""
        return np.append(self.request.input.decoder_ids, np.array(self.tokens, np.int32))

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache, which has no final states."""
        if self.request.params.prompt_logprobs and not self.tokens:
            return self.request.params.first_scored + len(self._prompt_tokens)
        return len(self.request.input.decoder_ids) + len(self.tokens) - 1

    def pack_scored(self, packer: Packer, prefilled: PackedSequence, _: Indices) -> TokenIds:
        """Ask for the states that score its input so far. Returns their labels."""
        if not self.request.params.prompt_logprobs:
            return NO_TOKENS
        start = self.request.params.first_scored + len(self._prompt_tokens)
        labels = self.request.input.decoder_ids[start + 1 : len(prefilled) + 1]
        packer.add_outputs(prefilled, np.arange(start, start + len(labels)))
        return labels

    def accept_scores(self, scores: Sequence[ScoredToken]) -> None:
        self._prompt_tokens += scores

    def sampling_state(self, pending: Sequence[int]) -> SamplingState:
        """Returns the state after its tokens, and then some that it has not accepted yet."""
        params, state = self.request.params, self._sampling
        if pending:
            state = replace(state, seen=[*self._seen, *pending])
        if self.matcher is not None:
            return replace(state, allowed=self.matcher.allowed)
        if len(self.tokens) + len(pending) < params.min_tokens:
            return replace(state, forbidden=params.stop_tokens)
        return state

    def follows_draft(self, drawn: Sequence[ScoredToken]) -> bool:
        """Whether this step's tokens are all the draft's, so that it has logits for another."""
        is_right = self.draft[: len(drawn)] == [token.id for token in drawn]
        return is_right and all(token.objection is None for token in drawn)

    def advance(self, drawn: Sequence[ScoredToken]) -> Iterator[StepOutput]:
        """Takes a step's tokens up to the answer's end, and yields an output for each."""
        self.draft, self.forced = [], list(drawn[-1].forced)
        for token in drawn:
            yield (output := self._accept(token))
            if output.is_last:
                return

    def _accept(self, token: ScoredToken) -> StepOutput:
        request, params = self.request, self.request.params
        prompt_tokens = () if self.tokens else self._prompt_tokens
        if not params.max_tokens:
            return StepOutput(
                self.request_id, (), "", prompt_tokens, self._result(Reply(""), "length")
            )
        if (objection := token.objection) is not None:
            error = type(objection)(f"{request.origin}: {objection}")
            return StepOutput(self.request_id, error=error)
        self.tokens.append(token.id)
        self._seen.append(token.id)
        self._logprobs.append(token.logprob)
        whole = result = None
        if reason := self._add(token.id):
            whole = self._text.whole(has_ended=reason == "eos")
            result = self._result(whole, reason)
        news = self._text.news(whole) if request.streams else Reply("")
        return StepOutput(
            self.request_id,
            (token,),
            news.text,
            prompt_tokens,
            result,
            reasoning=news.reasoning,
            text_start=(whole or news).text_start,
            calls=news.call_texts,
            reused_tokens=self.reused_tokens or 0,
            reasoning_tokens=self._text.reasoning_tokens if whole and whole.reasoning else 0,
        )

    def _add(self, token: int) -> FinishReason | None:
        """Adds a token to the text, and returns why the answer ends with it, if it does."""
        params = self.request.params
        if token in params.stop_tokens:
            return "eos"
        self._text.add(token)
        if self._text.has_stopped:
            return "stop"
        return "length" if len(self.tokens) >= params.max_tokens else None

    def _result(self, reply: Reply, reason: FinishReason) -> Generation:
        return Generation(
            text=reply.text,
            tokens=self.tokens,
            finish_reason="tool_calls" if reply.calls and reason != "length" else reason,
            logprobs=self._logprobs if self.request.params.logprobs else None,
            truncated=self.request.input.truncated,
            reasoning=reply.reasoning or None,
            tool_calls=list(reply.calls) or None,
            has_invalid_call=reply.has_invalid_call,
        )


class ScoreSequence(SequenceState):
    """Scores every choice whole, its end token included. Shared prefixes are computed once."""

    def __init__(self, request_id: Hashable, request: Request) -> None:
        super().__init__(request_id, request)
        self.prefill_ids = request.input.decoder_ids
        self.reusable_tokens = len(self.prefill_ids) - 1
        self._in_token_order = sorted(request.input.choices.items(), key=lambda x: x[1].tolist())
        self._branches: list[tuple[int, TokenIds]] = []
        """For each, how many tokens it shares with the choice before it, and its others."""
        previous = NO_TOKENS
        for _, ids in self._in_token_order:
            shared = common_length([ids[:-1], previous])
            self._branches.append((shared, ids[shared:-1]))
            previous = ids[:-1]
        self.choice_tokens = sum(len(ids) for _, ids in self._branches)

    def pack_scored(self, packer: Packer, prefilled: PackedSequence, slots: Indices) -> TokenIds:
        """After its input's last chunk, pack the choices into `slots`. Returns their labels."""
        given, previous = len(prefilled), prefilled
        if given < len(self.prefill_ids):
            return NO_TOKENS
        for shared, ids in self._branches:
            previous = packer.add_tokens(ids, previous.prefix(given + shared), slots[: len(ids)])
            slots = slots[len(ids) :]
            packer.add_outputs(previous, np.arange(given - 1, len(previous)))
        return np.concatenate([ids for _, ids in self._in_token_order])

    def accept_scores(self, scores: Sequence[ScoredToken]) -> StepOutput:
        choices, remaining = self.request.input.choices, iter(scores)
        by_choice = {
            choice: list(islice(remaining, len(ids))) for choice, ids in self._in_token_order
        }
        totals = [sum(token.logprob for token in by_choice[choice]) for choice in choices]
        logits = torch.tensor(totals, dtype=torch.float64) / self.request.params.choice_temperature
        shares = logits.softmax(0).tolist()
        probabilities = dict(zip(choices, shares, strict=True))
        best = max(probabilities, key=probabilities.__getitem__)
        result = Generation(
            text=best,
            tokens=choices[best].tolist(),
            finish_reason="choice",
            logprobs=[x.logprob for x in by_choice[best]] if self.request.params.logprobs else None,
            probabilities=probabilities,
            truncated=self.request.input.truncated,
        )
        reused = self.reused_tokens or 0
        return StepOutput(
            self.request_id, by_choice[best], best, result=result, reused_tokens=reused
        )
