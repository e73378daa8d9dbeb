"""The routes, and the life of one request: read, queued, answered or abandoned."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator
from functools import partial

import fastapi
import prometheus_client
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException

from ..embeddings import Embedder
from ..generation import Engine, Event
from ..text import Tokenizer
from . import messages
from .access import Access
from .completions import ChatCompletions, Completions
from .connection import Bodies, client_left, disconnection, ends_soon, kept_alive, unless_left
from .embeddings import EmbeddingsBody
from .errors import ApiError, internal_error
from .exchange import KEEP_ALIVE, Exchange
from .metrics import Metrics
from .protocol import Body, ChatBody
from .request_log import RequestLog
from .responses import Responses
from .spellings import Json
from .store import Store
from .worker import Job, Worker

log = logging.getLogger("fakmodels")


def create_app(engine: Engine, tokenizer: Tokenizer, *, name: str, access: Access, capacity: int) -> fastapi.FastAPI:
    """`name` is the model's name for clients. Past `capacity` choices, running or waiting, requests are refused."""
    service = _Service(engine, tokenizer, name, capacity)

    async def check_access(request: fastapi.Request) -> None:
        access.check_page(request.headers)
        if request.scope["path"] != "/health":
            access.check_key(request.headers)

    # FastAPI's own documentation pages would load scripts from elsewhere.
    app = fastapi.FastAPI(lifespan=service.lifespan, dependencies=[fastapi.Depends(check_access)], openapi_url=None)
    app.get("/health")(service.health)
    app.get("/metrics")(service.show_metrics)
    app.get("/v1/models")(service.list_models)
    app.get("/v1/models/{name:path}")(service.show_model)
    for path, route in service.posts.items():
        app.post(path)(route)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, service.report)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RequestLog)
    return app


class _Service:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, name: str, capacity: int) -> None:
        self.tokenizer = tokenizer
        self.name = name
        if name in engine.adapters:
            raise ValueError(f"the adapter {name!r} has the model's own name")
        models = {name: engine.model} | {each.name: each.model for each in engine.adapters.values()}
        shared = {"object": "model", "created": int(time.time()), "owned_by": "fakmodels"}
        shared["max_model_len"] = engine.context  # as vLLM names it, and `parent`
        self.descriptions = {name: {"id": name, **shared}}
        self.descriptions |= {each: {"id": each, **shared, "parent": name} for each in engine.adapters}
        self.metrics = Metrics(engine)
        self.worker = Worker(engine, self.metrics, capacity)
        self.watchers: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive
        self.bodies = Bodies()
        self.store = Store()
        self.posts = {
            "/v1/chat/completions": self.chat,
            "/v1/completions": self.complete,
            "/v1/responses": self.respond,
            "/v1/messages": self.message,
            "/v1/messages/count_tokens": self.count_tokens,
            "/v1/embeddings": self.embed,
        }
        self.embedders: dict[str, Embedder] | str  # by model, or why there are none
        try:
            self.embedders = {each: Embedder(model, tokenizer) for each, model in models.items()}
        except (ValueError, OSError) as error:
            self.embedders = str(error).replace(engine.model.origin.source or "this model", name)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: fastapi.FastAPI) -> AsyncIterator[None]:
        self.worker.start()
        try:
            yield
        finally:
            self.worker.stop()

    async def health(self) -> Response:
        self.worker.check_open()
        return _respond({"status": "ok"})

    async def show_metrics(self) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        return _respond({"object": "list", "data": list(self.descriptions.values())})

    async def show_model(self, name: str) -> Response:
        return _respond(self.descriptions[self._choose_model(name)])

    async def chat(self, request: fastapi.Request) -> Response:
        return await self._answer(request, ChatCompletions(self.tokenizer))

    async def complete(self, request: fastapi.Request) -> Response:
        return await self._answer(request, Completions(self.tokenizer))

    async def respond(self, request: fastapi.Request) -> Response:
        return await self._answer(request, Responses(self.tokenizer, self.store))

    async def message(self, request: fastapi.Request) -> Response:
        return await self._answer(request, messages.Messages(self.tokenizer, request.headers))

    async def count_tokens(self, request: fastapi.Request) -> Response:
        body = await self._open(request, messages.Messages(self.tokenizer, request.headers))
        assert isinstance(body, ChatBody)
        with self.worker.places(1):
            request.state.prompt_tokens = tokens = await self.worker.tokenise(body.prompt_tokens)
        return _respond({"input_tokens": tokens})

    async def embed(self, request: fastapi.Request) -> Response:
        body = await self.bodies.read(request, EmbeddingsBody.read)
        model = self._choose_model(body.model)
        if isinstance(self.embedders, str):
            raise ApiError(400, self.embedders, "model")
        embedder = self.embedders[model]
        vectors = []
        with self.worker.places(1):
            texts = await self.worker.tokenise(lambda engine: body.texts(engine, embedder))
            request.state.prompt_tokens = tokens = sum(len(text.ids) for text in texts)
            for batch in embedder.batches(texts):  # other requests' chores come between them
                chore = self.worker.chore(partial(embedder.vectors, batch, body.dimensions))
                vectors += list(await unless_left(request, chore))
        return Response(await asyncio.to_thread(body.response, vectors, model, tokens), media_type="application/json")

    async def report(self, request: fastapi.Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {path:.100}"
            if error.status_code == 404:
                message += f". The API here is {', '.join(self.posts)} and /v1/models"
            error = ApiError(error.status_code, message, headers=error.headers)
        elif not isinstance(error, ApiError):
            error = internal_error()  # uvicorn logs the original
        self._count(request, error)
        is_anthropics = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        body = messages.error_body(error) if is_anthropics else error.body()
        return Response(json.dumps(body), error.status, error.headers, "application/json")

    def _count(self, request: fastapi.Request, error: ApiError) -> None:
        self.metrics.errors.labels(error.status).inc()
        request.state.error = error

    def _choose_model(self, name: str | None) -> str:
        """The name of the model that serves a request, on any route."""
        if name is not None and name not in self.descriptions:
            known = " or ".join(map(repr, self.descriptions))
            raise ApiError(404, f"the model here is {known:.500}, not {name!r:.100}", "model", "model_not_found")
        return self.name if name is None else name

    async def _open(self, request: fastapi.Request, exchange: Exchange) -> Body:
        exchange.body = await self.bodies.read(request, exchange.read)
        exchange.model = self._choose_model(exchange.body.model)
        request.state.exchange = exchange
        return exchange.body

    async def _answer(self, request: fastapi.Request, exchange: Exchange) -> Response:
        body = await self._open(request, exchange)
        submitted = asyncio.create_task(self._submit(request, exchange))
        if body.stream:
            if await ends_soon(submitted):
                submitted.result()  # a refusal gets its own status, unless the stream has had to begin
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx would hold the chunks back
            stream = self._stream(request, submitted, exchange)
            return StreamingResponse(stream, headers=headers, media_type="text/event-stream")
        job = await submitted
        async for events in job.events():
            for _, event in events:
                _raise_any_failure(event, body)
        return Response(await asyncio.to_thread(exchange.whole), media_type="application/json")

    async def _submit(self, request: fastapi.Request, exchange: Exchange) -> Job:
        job = await unless_left(request, self.worker.submit(exchange.body))
        exchange.requests = job.requests
        watcher = asyncio.create_task(disconnection(request))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        watcher.add_done_callback(lambda _: self.worker.cancel(job, client_left()))
        return job

    async def _stream(self, request: fastapi.Request, job: asyncio.Task[Job], exchange: Exchange) -> AsyncIterator[str]:
        try:
            while not job.done():
                yield KEEP_ALIVE
                await ends_soon(job)
            changes = _changes(job.result(), exchange)
            yield await asyncio.to_thread(exchange.opening)
            async for text in kept_alive(changes, exchange.keep_alive):
                yield text
            yield await asyncio.to_thread(exchange.closing)
        except ApiError as error:
            self._count(request, error)
            yield exchange.failure(error)


async def _changes(job: Job, exchange: Exchange) -> AsyncIterator[str]:
    async for events in job.events():
        sound = [(index, event) for index, event in events if event.finish != "error"]
        if text := "".join(change for index, event in sound for change in exchange.changes(index, event)):
            yield text
        for _, event in events:
            _raise_any_failure(event, exchange.body)


def _raise_any_failure(event: Event, body: Body) -> None:
    if event.finish != "error":
        return
    error = event.request.error
    if isinstance(error, ValueError):  # such as a schema that proves too complex on the way
        raise body.blame(error)
    log.error("A request failed", exc_info=error)
    raise internal_error()


def _respond(content: Json) -> Response:
    return Response(json.dumps(content), media_type="application/json")
