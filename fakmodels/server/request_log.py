"""One line in the log for each request. It has counts and the server's own words, and nothing that a user wrote."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .exchange import Exchange

log = logging.getLogger("fakmodels")

_POLLED = ("/health", "/metrics")  # logged only when they fail


class RequestLog:
    """Middleware. A route may leave its `exchange`, an `error` or its `prompt_tokens` in the request's state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope.setdefault("state", {})
        started = time.perf_counter()
        status = 500

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            route = getattr(scope.get("route"), "path", "(no route)")
            facts = [f"{time.perf_counter() - started:.2f} s"]
            if error := state.get("error"):  # a stream has begun with 200
                status = error.status
                facts += [error.code] if error.code else []
            if "prompt_tokens" in state:
                facts.append(f"{state['prompt_tokens']} prompt tokens")
            if "exchange" in state:
                facts += _facts(state["exchange"])
            if status != 200 or route not in _POLLED:
                log.info("%.10s %s %d: %s", scope["method"], route, status, ", ".join(facts))


def _facts(exchange: Exchange) -> list[str]:
    facts = []
    if exchange.requests:
        prompt, cached, new = exchange.token_counts()
        ends = sorted({request.finish or "cancelled" for request in exchange.requests})
        facts += [f"{prompt} prompt tokens", f"{cached} cached", f"{new} new", f"ended by {' and '.join(ends)}"]
    if exchange.left_out:
        facts.append(f"left out: {' '.join(sorted(exchange.left_out)[:16])}")
    return facts
