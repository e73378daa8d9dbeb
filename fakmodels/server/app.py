"""The routes, and the life of one request: read, queued, answered or abandoned."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable

import fastapi
import prometheus_client
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..generation import Engine, Event
from ..text import Tokenizer
from .access import Access
from .errors import ApiError, internal_error, queue_full
from .metrics import Metrics
from .protocol import Body, ChatBody, CompletionBody
from .responses import ChatWriter, CompletionWriter, Writer
from .spellings import Json
from .worker import Job, Worker

log = logging.getLogger("fakmodels")

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60  # or a client that stalls would hold up the shutdown for ever
MAX_BYTES_ARRIVING = 256 * 2**20  # of all the bodies that are being read. Past it, only small ones are taken.
_SMALL_BODY_BYTES = 2**18
KEEP_ALIVE_SECONDS = 5  # clients and proxies drop a stream that is silent for long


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
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.complete)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, service.report)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _Service:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, name: str, capacity: int) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.description = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "fakmodels"}
        self.description["max_model_len"] = engine.context  # as vLLM names it
        self.metrics = Metrics(engine)
        self.worker = Worker(engine, self.metrics, capacity)
        self.watchers: set[asyncio.Task[None]] = set()  # the event loop does not keep its tasks alive
        self.bytes_arriving = 0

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
        return _respond({"object": "list", "data": [self.description]})

    async def show_model(self, name: str) -> Response:
        self._check_model(name)
        return _respond(self.description)

    async def chat(self, request: fastapi.Request) -> Response:
        return await self._answer(request, ChatBody, ChatWriter)

    async def complete(self, request: fastapi.Request) -> Response:
        return await self._answer(request, CompletionBody, CompletionWriter)

    async def report(self, request: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
            if error.status_code == 404:
                message += ". The API here is /v1/chat/completions, /v1/completions and /v1/models"
            error = ApiError(error.status_code, message, headers=error.headers)
        elif not isinstance(error, ApiError):
            error = internal_error()  # uvicorn logs the original
        self.metrics.errors.labels(error.status).inc()
        return Response(json.dumps(error.body()), error.status, error.headers, "application/json")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"the model here is {self.name!r}, not {name!r:.100}", "model", "model_not_found")

    async def _answer(self, request: fastapi.Request, body_type: type[Body], writer_type: type[Writer]) -> Response:
        body = await self._read(request, body_type)
        self._check_model(body.model)
        submitted = asyncio.create_task(self._submit(request, body))
        if body.stream:
            await asyncio.wait([submitted], timeout=KEEP_ALIVE_SECONDS)
            if submitted.done():
                submitted.result()  # a refusal gets its own status, unless the stream has had to begin
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx would hold the chunks back
            stream = _kept_alive(self._stream(submitted, body, writer_type))
            return StreamingResponse(stream, headers=headers, media_type="text/event-stream")
        job = await submitted
        async for events in job.events():
            for _, event in events:
                _raise_any_failure(event, body)
        writer = writer_type(body, job.requests, self.name, self.tokenizer)
        return Response(await asyncio.to_thread(writer.whole), media_type="application/json")

    async def _read(self, request: fastapi.Request, body_type: type[Body]) -> Body:
        too_large = ApiError(413, f"the body is past the limit of {MAX_BODY_BYTES // 2**20} MiB")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        content = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self.bytes_arriving += len(chunk)
                    if len(content) > MAX_BODY_BYTES:
                        raise too_large
                    if len(content) > _SMALL_BODY_BYTES and self.bytes_arriving > MAX_BYTES_ARRIVING:
                        raise queue_full()
            return await asyncio.to_thread(body_type.parse, bytes(content))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        except ClientDisconnect:
            raise _client_left() from None
        finally:
            self.bytes_arriving -= len(content)

    async def _submit(self, request: fastapi.Request, body: Body) -> Job:
        job = await self.worker.submit(body)
        watcher = asyncio.create_task(self._cancel_once_unwanted(request, job))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        return job

    async def _stream(self, submitted: Awaitable[Job], body: Body, writer_type: type[Writer]) -> AsyncIterator[str]:
        try:
            job = await submitted
            writer = writer_type(body, job.requests, self.name, self.tokenizer)
            async for events in job.events():
                if chunks := [chunk for index, event in events for chunk in writer.chunks(index, event)]:
                    yield _server_sent(*chunks)
                for _, event in events:
                    _raise_any_failure(event, body)
            if body.stream_options.include_usage:
                yield _server_sent(writer.usage_chunk())
        except ApiError as error:
            self.metrics.errors.labels(error.status).inc()
            yield _server_sent(json.dumps(error.body()))
        yield _server_sent("[DONE]")

    async def _cancel_once_unwanted(self, request: fastapi.Request, job: Job) -> None:
        """ASGI reports a disconnection when the client leaves, and also when the response has ended, in any way."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.cancel(job, _client_left())


async def _kept_alive(stream: AsyncIterator[str]) -> AsyncIterator[str]:
    """The stream, with a comment in each pause: in the queue, during a long prompt, or while a call is gathered."""
    coming = asyncio.ensure_future(anext(stream, None))
    try:
        while True:
            await asyncio.wait([coming], timeout=KEEP_ALIVE_SECONDS)
            if not coming.done():
                yield ": keep-alive\n\n"
            elif text := coming.result():
                yield text
                coming = asyncio.ensure_future(anext(stream, None))
            else:
                return
    finally:
        coming.cancel()


def _raise_any_failure(event: Event, body: Body) -> None:
    if event.finish != "error":
        return
    error = event.request.error
    if isinstance(error, ValueError):  # such as a schema that proves too complex on the way
        raise body.blame(error)
    log.error("A request failed", exc_info=error)
    raise internal_error()


def _client_left() -> ApiError:
    return ApiError(499, "the client left")  # nginx's status for it; only the metrics see it


def _respond(content: Json) -> Response:
    return Response(json.dumps(content), media_type="application/json")


def _server_sent(*events: str) -> str:
    return "".join(f"data: {event}\n\n" for event in events)
