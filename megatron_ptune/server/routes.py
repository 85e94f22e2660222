"""The FastAPI application."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from megatron_ptune.config.specs.server_settings import ServerSettings
from megatron_ptune.data.records import Number
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.server import openai_responses as wire
from megatron_ptune.server.api_errors import ApiError, ErrorResponse, from_invalid_body
from megatron_ptune.server.broker import Broker, Job
from megatron_ptune.server.catalog import Catalog, Model
from megatron_ptune.server.guards import Guards
from megatron_ptune.server.openai_requests import (
    TOO_DEEP,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    SamplingBody,
)
from megatron_ptune.server.prometheus import Metrics
from megatron_ptune.server.replies import (
    ChatWriter,
    CompletionWriter,
    ReplyWriter,
    embeddings_reply,
)
from megatron_ptune.server.request_mapping import (
    chat_requests,
    completion_requests,
    embedding_requests,
)
from megatron_ptune.server.responses_reply import ResponseWriter
from megatron_ptune.server.responses_request import CHAT_NAMES, ResponsesBody
from megatron_ptune.server.token_logprobs import TokenSpeller
from megatron_ptune.utils.version import VERSION

_ERRORS: dict[int | str, dict[str, Any]] = {x: {"model": ErrorResponse} for x in ("4XX", "5XX")}
_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_CLIENT_LEFT = 499  # nginx's status
_ECHOES = 32  # a reply may repeat this many times the largest body


class Exchange:
    """One HTTP request, until its response has been sent or its client has left."""

    def __init__(self, http: HttpRequest, stack: AsyncExitStack) -> None:
        self._http, self._stack = http, stack
        self.fingerprint = ""
        """That of the version which answers, once the job has started."""

    async def start(
        self,
        broker: Broker,
        size: int,
        find: Callable[[], Model],
        requests_for: Callable[[Model], Iterable[Request]],
    ) -> Job:
        """Returns the job of `size` sequences. Both functions run on the catalog's own thread."""

        def build() -> Iterable[Request]:
            model = find()
            self.fingerprint = model.fingerprint
            return requests_for(model)

        job = await self._stack.enter_async_context(broker.job(size, build))
        self._stack.callback(asyncio.create_task(self._fail_on_disconnect(job)).cancel)
        await job.built()
        return job

    async def keep_numbers_as_typed(self, body: SamplingBody) -> None:
        """Keep the fields' numbers as typed, as in a file of rows, where 1.50 is not 1.5."""
        if body.fields:
            body.fields = json.loads(await self._http.body(), parse_float=Number)["fields"]

    async def _fail_on_disconnect(self, job: Job) -> None:
        await self._http.receive()  # the body has been read, so nothing else can come
        job.put(ApiError(_CLIENT_LEFT, "The client has left."))


async def _exchange(http: HttpRequest) -> AsyncIterator[Exchange]:
    async with AsyncExitStack() as stack:
        yield Exchange(http, stack)


_Exchange = Annotated[Exchange, Depends(_exchange)]


def build_app(
    settings: ServerSettings,
    catalog: Catalog,
    broker: Broker,
    metrics: Metrics,
    speller: TokenSpeller,
) -> FastAPI:
    """Returns the application, with its routes, guards and error handlers."""
    app = FastAPI(
        title="megatron-ptune",
        version=VERSION,
        docs_url=None,  # those pages load their scripts from another host
        redoc_url=None,
        responses=_ERRORS,
        exception_handlers=dict.fromkeys(
            (ApiError, RequestValidationError, HTTPException, Exception), _error_response
        ),
    )
    app.add_middleware(
        Guards,
        settings.api_key,
        settings.max_body_bytes,
        lambda status: metrics.responses.labels(status).inc(),
    )

    @app.post("/v1/completions", response_model=wire.Completion, responses=_STREAM)
    async def completions(body: CompletionBody, exchange: _Exchange) -> Response:
        await exchange.keep_numbers_as_typed(body)
        if len(body.prompts) * len(str(body.fields or "")) > settings.max_body_bytes:
            raise ApiError(413, "The fields are too long to go with every prompt. Send fewer.")
        if body.echo and (body.n or 1) * len(str(body.prompt)) > _ECHOES * settings.max_body_bytes:
            raise ApiError(413, "The prompts are too long to echo n times. Lower n.")
        size = len(body.prompts) * (body.n or 1)
        find = partial(catalog.find, body.model)
        job = await exchange.start(broker, size, find, partial(completion_requests, body=body))
        return await _respond(CompletionWriter(body, job, exchange.fingerprint, speller), body)

    async def start_chat(body: ChatBody, exchange: Exchange, *, may_cut: bool = True) -> Job:
        find = partial(catalog.find_for_rows, body.model)
        build = partial(chat_requests, body=body, may_cut=may_cut)
        return await exchange.start(broker, body.n or 1, find, build)

    @app.post("/v1/chat/completions", response_model=wire.ChatCompletion, responses=_STREAM)
    async def chat_completions(body: ChatBody, exchange: _Exchange) -> Response:
        await exchange.keep_numbers_as_typed(body)
        job = await start_chat(body, exchange)
        return await _respond(ChatWriter(body, job, exchange.fingerprint, speller), body)

    @app.post("/v1/responses", response_model=dict[str, Any], responses=_STREAM)
    async def responses(body: ResponsesBody, exchange: _Exchange) -> Response:
        await exchange.keep_numbers_as_typed(body)
        try:
            job = await start_chat(body.as_chat(), exchange, may_cut=body.truncation != "disabled")
        except ApiError as error:
            raise error.renamed(CHAT_NAMES) from None
        return await _respond(ResponseWriter(body, job, exchange.fingerprint), body)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody, exchange: _Exchange) -> wire.Embeddings:
        find, size = partial(catalog.find_for_rows, body.model), len(body.texts)
        job = await exchange.start(broker, size, find, partial(embedding_requests, body=body))
        return await embeddings_reply(body, job, exchange.fingerprint)

    @app.get("/v1/models")
    async def models() -> wire.ModelList:
        return wire.ModelList(data=list(map(_card, catalog.models.values())))

    @app.get("/v1/models/{name:path}")  # a name on the hub has a slash
    async def model(name: str) -> wire.ModelCard:
        return _card(catalog.find(name))

    @app.get("/health")
    async def health() -> wire.Health:
        if broker.refusal is not None:
            raise ApiError(503, broker.refusal)
        return wire.Health()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _respond(writer: ReplyWriter | ResponseWriter, body: SamplingBody) -> Response:
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
        return StreamingResponse(await writer.events(), 200, headers, "text/event-stream")
    return Response(await writer.whole(), media_type="application/json")


def _card(model: Model) -> wire.ModelCard:
    encoder = (model.for_rows or model.builder).encoder
    return wire.ModelCard(
        id=model.name,
        created=model.created,
        system_fingerprint=model.fingerprint,
        max_model_len=encoder.task.row_format.max_seq_length,
        fields=[] if model.is_backbone else encoder.input_fields,
    )


async def _error_response(_: HttpRequest, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return from_invalid_body(error).response()
    if isinstance(error, HTTPException) and isinstance(error.__cause__, RecursionError):
        return ApiError(400, TOO_DEEP).response()
    if isinstance(error, HTTPException) and isinstance(error.__cause__, UnicodeError):
        return ApiError(400, "The body cannot be parsed: it is not UTF-8.").response()
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail).response(error.headers)
    return ApiError(500, "The request failed. The server's log has the cause.").response()
