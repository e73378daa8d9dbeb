"""One client's connection: reading its body within limits, noticing that it has left, and keeping its stream alive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import fastapi
from starlette.requests import ClientDisconnect

from .errors import ApiError, queue_full
from .protocol import json_object
from .spellings import Json

T = TypeVar("T")

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60  # or a client that stalls would hold up the shutdown for ever
MAX_BYTES_ARRIVING = 256 * 2**20  # of all the bodies that are being read. Past it, only small ones are taken.
_SMALL_BODY_BYTES = 2**18
KEEP_ALIVE_SECONDS = 5  # clients and proxies drop a stream that is silent for long


class Bodies:
    def __init__(self) -> None:
        self._arriving = 0  # bytes

    async def read(self, request: fastapi.Request, read: Callable[[Json], T]) -> T:
        too_large = ApiError(413, f"the body is past the limit of {MAX_BODY_BYTES // 2**20} MiB")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        content = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self._arriving += len(chunk)
                    if len(content) > MAX_BODY_BYTES:
                        raise too_large
                    if len(content) > _SMALL_BODY_BYTES and self._arriving > MAX_BYTES_ARRIVING:
                        raise queue_full()
            return await asyncio.to_thread(lambda: read(json_object(bytes(content))))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        except ClientDisconnect:
            raise client_left() from None
        finally:
            self._arriving -= len(content)


async def disconnection(request: fastapi.Request) -> None:
    """ASGI reports one when the client leaves, and also when the response has ended, in any way."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def unless_left(request: fastapi.Request, work: Awaitable[T]) -> T:
    """The work is cancelled if the client leaves first."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.create_task(disconnection(request))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise client_left()
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def ends_soon(work: asyncio.Future[Any]) -> bool:
    """Wait for it, but only for as long as a stream may be silent."""
    await asyncio.wait([work], timeout=KEEP_ALIVE_SECONDS)
    return work.done()


async def kept_alive(stream: AsyncIterator[str], keep_alive: Callable[[], str]) -> AsyncIterator[str]:
    """The stream, with a sign of life in each pause: in the queue, during a long prompt, or while text is held."""
    coming = asyncio.ensure_future(anext(stream, None))
    try:
        while True:
            if not await ends_soon(coming):
                yield keep_alive()
            elif text := coming.result():
                yield text
                coming = asyncio.ensure_future(anext(stream, None))
            else:
                return
    finally:
        coming.cancel()


def client_left() -> ApiError:
    return ApiError(499, "the client left")  # nginx's status for it; only the metrics and the log see it
