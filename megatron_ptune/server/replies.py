"""From a job's outputs to a reply, whole or as server-sent events."""

import asyncio
import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_ptune.inference.step_output import ScoredToken, StepOutput
from megatron_ptune.server import openai_responses as wire
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.broker import Job
from megatron_ptune.server.openai_requests import (
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    StreamOptions,
)
from megatron_ptune.server.token_logprobs import TokenSpeller
from megatron_ptune.specs.generation_result import Generation


@dataclass
class _Answer:
    """One sequence. `text` and `tokens` are what has not been sent yet."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    result: Generation | None = None
    length: int = 0
    characters: int = 0
    is_unsent: bool = True

    def add(self, output: StepOutput) -> None:
        self.result = result = output.result
        news = output.text if result is None else result.text[self.characters :]
        self.text += news
        self.characters += len(news)
        self.tokens += [*output.prompt_tokens, *output.tokens]
        self.length = self.length + len(output.tokens) if result is None else len(result.tokens)

    def mark_sent(self) -> None:
        self.text, self.tokens, self.is_unsent = "", [], False

    def outcome(self) -> dict[str, Any]:
        if (result := self.result) is None:
            return {"index": self.index}
        return {
            "index": self.index,
            "finish_reason": "length" if result.finish_reason == "length" else "stop",
            "probabilities": result.probabilities,
            "entities": result.entities,
            "truncated": result.truncated,
        }


class ReplyWriter(ABC):
    def __init__(self, body: GenerationBody, job: Job, speller: TokenSpeller, kind: str) -> None:
        self._body, self._job, self._speller = body, job, speller
        self._answers = [_Answer(index) for index in range(len(job.requests))]
        self._prompt_tokens = sum(x.input.prompt_tokens for x in job.requests[:: body.n or 1])
        id_ = f"{kind}-{uuid.uuid4().hex}"
        self._heading: dict[str, Any] = {
            "id": id_,
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self) -> str:
        """Many log-probabilities take seconds to write, so that is done off the event loop."""
        async for index, output in self._job.outputs():
            self._answers[index].add(output)
        reply = await asyncio.to_thread(self._reply, self._answers, self._usage())
        return reply.model_dump_json()

    async def events(self) -> AsyncIterator[str]:
        """They start with the first output, so that an error until then has its own status."""
        chunks = self._chunks()
        return _as_events(await anext(chunks), chunks)

    async def _chunks(self) -> AsyncIterator[wire.Reply]:
        options = self._body.stream_options or StreamOptions()
        async for index, output in self._job.outputs():
            answer = self._answers[index]
            answer.add(output)
            yield self._reply([answer], self._usage() if options.continuous_usage_stats else None)
            answer.mark_sent()
        if options.include_usage:
            yield self._reply([], self._usage())

    def _usage(self) -> wire.Usage:
        return _usage(self._prompt_tokens, sum(answer.length for answer in self._answers))

    @abstractmethod
    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply: ...


class CompletionWriter(ReplyWriter):
    def __init__(self, body: CompletionBody, job: Job, speller: TokenSpeller) -> None:
        super().__init__(body, job, speller, "cmpl")
        self._offsets = [0] * len(job.requests)
        for answer, request in zip(self._answers, job.requests, strict=True):
            prompt = body.prompts[answer.index // (body.n or 1)]
            if body.echo:
                answer.text = prompt if isinstance(prompt, str) else speller.decode(prompt)
            if request.params.prompt_logprobs:
                answer.tokens = [ScoredToken(int(request.input.text[0]))]

    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply:
        choices = [
            wire.CompletionChoice(text=x.text, logprobs=self._logprobs(x), **x.outcome())
            for x in answers
        ]
        return wire.Completion(choices=choices, usage=usage, **self._heading)

    def _logprobs(self, answer: _Answer) -> wire.CompletionLogprobs | None:
        if (top := self._body.likeliest) is None:
            return None
        starts_prompt = answer.is_unsent and self._job.requests[answer.index].params.prompt_logprobs
        logprobs = self._speller.for_completion(
            answer.tokens, top, self._offsets[answer.index], starts_prompt=starts_prompt
        )
        self._offsets[answer.index] += sum(map(self._speller.characters, answer.tokens))
        return logprobs


class ChatWriter(ReplyWriter):
    def __init__(self, body: ChatBody, job: Job, speller: TokenSpeller) -> None:
        super().__init__(body, job, speller, "chatcmpl")

    def _reply(self, answers: Sequence[_Answer], usage: wire.Usage | None) -> wire.Reply:
        if self._body.stream:
            deltas = [wire.ChatChunkChoice(delta=_message(x), **self._rest(x)) for x in answers]
            return wire.ChatCompletionChunk(choices=deltas, usage=usage, **self._heading)
        choices = [wire.ChatChoice(message=_message(x), **self._rest(x)) for x in answers]
        return wire.ChatCompletion(choices=choices, usage=usage, **self._heading)

    def _rest(self, answer: _Answer) -> dict[str, Any]:
        top = self._body.likeliest
        logprobs = None if top is None else self._speller.for_chat(answer.tokens, top)
        return answer.outcome() | {"logprobs": logprobs}


async def embeddings_reply(body: EmbeddingBody, job: Job) -> wire.Embeddings:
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
    return wire.Embeddings(model=body.model, data=sorted(data, key=lambda x: x.index), usage=usage)


def _message(answer: _Answer) -> wire.Message:
    return wire.Message(role="assistant" if answer.is_unsent else None, content=answer.text)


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
