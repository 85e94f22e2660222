"""From a job's outputs to a reply, whole or as server-sent events."""

import asyncio
import base64
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

import numpy as np

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.step_output import ScoredToken, StepOutput
from megatron_ptune.server import openai_responses as wire
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.broker import Job
from megatron_ptune.server.call_deltas import CallDeltas, new_id
from megatron_ptune.server.openai_requests import (
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    StreamOptions,
)
from megatron_ptune.server.token_logprobs import SpelledToken, TextTokens, TokenSpeller


class _Answer:
    """One sequence, of which each chunk takes what is new."""

    def __init__(self, index: int, request: Request, speller: TokenSpeller) -> None:
        self.index, self.request, self._speller = index, request, speller
        self.prompt_tokens: list[ScoredToken] = []
        self.result: Generation | None = None
        self.length = 0
        self.is_unsent = True
        self._text, self._tokens = "", list[ScoredToken]()
        self._sent = 0
        self._reasoning, self._reasoning_sent = "", 0
        self._spelling = TextTokens()
        self._call_deltas = CallDeltas()
        self.calls: list[wire.ToolCall] = []
        """What its latest output adds to its calls."""

    def add(self, output: StepOutput) -> None:
        self.result = result = output.result
        self.calls = self._call_deltas.take(output)
        if result is None or self._call_deltas.is_cut_off:
            self._text += output.text
        else:
            self._text = result.text
        self._reasoning = (result and result.reasoning) or self._reasoning + output.reasoning
        self._spelling.skipped = output.text_start
        self._tokens += output.tokens
        self.prompt_tokens += output.prompt_tokens
        self.length = self.length + len(output.tokens) if result is None else len(result.tokens)

    def take(self) -> tuple[str, list[SpelledToken]]:
        """Returns the text that has not been sent, with its tokens if they are asked for."""
        self.is_unsent = False
        if not self.request.params.logprobs:
            news, self._sent = self._text[self._sent :], len(self._text)
            return news, []
        for token in self._tokens:
            self._spelling.add(token, self._speller.piece(token.id))
        self._tokens = []
        news, tokens = self._spelling.take(self._text, is_whole=self.result is not None)
        # Clients that score a prompt find its end by counting back, so there every token is listed.
        return news, [x for x in tokens if x.piece or self.request.params.prompt_logprobs]

    def take_reasoning(self) -> str:
        """Returns the reasoning that has not been sent."""
        news, self._reasoning_sent = self._reasoning[self._reasoning_sent :], len(self._reasoning)
        return news

    def outcome(self) -> dict[str, Any]:
        if (result := self.result) is None:
            return {"index": self.index}
        reason = result.finish_reason
        return {
            "index": self.index,
            "finish_reason": reason if reason in ("length", "tool_calls") else "stop",
            "probabilities": result.probabilities,
            "entities": result.entities,
            "truncated": result.truncated,
        }


class ReplyWriter(ABC):
    """Collects a job's outputs into a reply, whole or streamed."""

    _id_prefix: ClassVar[str]

    def __init__(
        self, body: GenerationBody, job: Job, fingerprint: str, speller: TokenSpeller
    ) -> None:
        self._body, self._job, self._speller = body, job, speller
        self._answers = [_Answer(index, x, speller) for index, x in enumerate(job.requests)]
        self._prompt_tokens = sum(x.input.prompt_tokens for x in job.requests[:: body.n or 1])
        self._heading: dict[str, Any] = {
            "id": new_id(self._id_prefix),
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": fingerprint,
        }

    async def whole(self) -> str:
        """Returns the reply's JSON, built off the event loop since that may take seconds."""
        async for index, output in self._job.outputs():
            self._answers[index].add(output)
        reply = await asyncio.to_thread(self._reply, self._answers, self._usage())
        return reply.model_dump_json()

    async def events(self) -> AsyncIterator[str]:
        """Returns the stream once it has an output, so that an earlier error has its status."""
        chunks = self._chunks()
        return _as_events(await anext(chunks), chunks)

    async def _chunks(self) -> AsyncIterator[wire.Reply]:
        options = self._body.stream_options or StreamOptions()
        async for index, output in self._job.outputs():
            answer = self._answers[index]
            answer.add(output)
            usage = self._usage() if options.continuous_usage_stats else None
            for chunk in self._chunks_of(answer, usage):
                yield chunk
        if options.include_usage:
            yield self._reply([], self._usage())

    def _chunks_of(self, answer: _Answer, usage: wire.Usage | None) -> list[wire.Reply]:
        return [self._reply([answer], usage)]

    def _usage(self) -> wire.Usage:
        return _usage(self._prompt_tokens, sum(answer.length for answer in self._answers))

    @abstractmethod
    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply: ...


class CompletionWriter(ReplyWriter):
    """The writer of replies to /v1/completions."""

    _id_prefix = "cmpl-"

    def __init__(
        self, body: CompletionBody, job: Job, fingerprint: str, speller: TokenSpeller
    ) -> None:
        super().__init__(body, job, fingerprint, speller)
        self._echoed = body.prompts if body.echo else None
        self._echo_lengths = [0] * len(job.requests)

    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply:
        return wire.Completion(
            choices=list(map(self._choice, answers)), usage=usage, **self._heading
        )

    def _choice(self, answer: _Answer) -> wire.CompletionChoice:
        echo, echoed = self._echo(answer) if answer.is_unsent else ("", [])
        self._echo_lengths[answer.index] += len(echo)
        (text, written), logprobs = answer.take(), None
        if (top := self._body.likeliest) is not None:
            shift = self._echo_lengths[answer.index]
            tokens = [*echoed, *(x._replace(offset=x.offset + shift) for x in written)]
            logprobs = self._speller.for_completion(tokens, top, starts_prompt=bool(echoed))
        return wire.CompletionChoice(text=echo + text, logprobs=logprobs, **answer.outcome())

    def _echo(self, answer: _Answer) -> tuple[str, list[SpelledToken]]:
        if self._echoed is None:
            return "", []
        prompt = self._echoed[answer.index // (self._body.n or 1)]
        text = prompt if isinstance(prompt, str) else self._speller.decode(prompt)
        if not answer.request.params.prompt_logprobs:
            return text, []
        ids, spelling = answer.request.input.decoder_ids.tolist(), TextTokens()
        pieces = self._speller.prompt_pieces(ids, text)
        for token, piece in zip([ScoredToken(ids[0]), *answer.prompt_tokens], pieces, strict=True):
            spelling.add(token, piece)
        return spelling.take(b"".join(pieces).decode(errors="replace"), is_whole=True)


class ChatWriter(ReplyWriter):
    """The writer of replies to /v1/chat/completions."""

    _id_prefix = "chatcmpl-"

    def _chunks_of(self, answer: _Answer, usage: wire.Usage | None) -> list[wire.Reply]:
        """Returns the next chunks. The first has no tokens, which OpenAI's client counts twice."""
        if not answer.is_unsent or self._body.likeliest is None:
            return [self._reply([answer], usage)]
        answer.is_unsent = False
        role = wire.Message(role="assistant", content="")
        choice = wire.ChatChunkChoice(
            index=answer.index, delta=role, logprobs=wire.ChatLogprobs(content=[])
        )
        opening = wire.ChatCompletionChunk(choices=[choice], usage=usage, **self._heading)
        return [opening, self._reply([answer], usage)]

    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply:
        if self._body.stream:
            deltas = [wire.ChatChunkChoice(**self._choice(x, "delta")) for x in answers]
            return wire.ChatCompletionChunk(choices=deltas, usage=usage, **self._heading)
        choices = [wire.ChatChoice(**self._choice(x, "message")) for x in answers]
        return wire.ChatCompletion(choices=choices, usage=usage, **self._heading)

    def _choice(self, answer: _Answer, message_key: str) -> dict[str, Any]:
        is_first, top = answer.is_unsent, self._body.likeliest
        text, tokens = answer.take()
        calls = answer.calls
        message = wire.Message(
            role="assistant" if is_first else None,
            content=(text or None) if calls else text,
            reasoning_content=answer.take_reasoning() or None,
            tool_calls=calls or None,
        )
        logprobs = None if top is None else self._speller.for_chat(tokens, top)
        return answer.outcome() | {message_key: message, "logprobs": logprobs}


async def embeddings_reply(body: EmbeddingBody, job: Job, fingerprint: str) -> wire.Embeddings:
    """Returns the reply to /v1/embeddings, once all of the job's texts are embedded."""
    data = []
    async for index, output in job.outputs():
        assert output.result is not None
        vector: Any = output.result.embedding
        if body.encoding_format == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        data.append(
            wire.Embedding(index=index, embedding=vector, truncated=output.result.truncated)
        )
    usage = _usage(sum(request.input.prompt_tokens for request in job.requests), 0)
    data.sort(key=lambda embedding: embedding.index)
    return wire.Embeddings(model=body.model, system_fingerprint=fingerprint, data=data, usage=usage)


def _usage(given: int, written: int) -> wire.Usage:
    return wire.Usage(prompt_tokens=given, completion_tokens=written, total_tokens=given + written)


async def _as_events(first: wire.Reply, others: AsyncIterator[wire.Reply]) -> AsyncIterator[str]:
    yield f"data: {first.model_dump_json()}\n\n"
    try:
        async for chunk in others:
            yield f"data: {chunk.model_dump_json()}\n\n"
    except ApiError as error:
        yield f"data: {error.as_json()}\n\n"
    else:
        yield "data: [DONE]\n\n"
