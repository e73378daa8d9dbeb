"""Failures, in the shape that OpenAI's clients read."""

import re
from collections.abc import Mapping
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`param` names the field of the request that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """For an API that has its own names for some fields."""
        name = names.get(re.split(r"[.\[]", self.param or "")[0])
        if name is None or self.param is None:
            return self
        message = name + str(self).removeprefix(self.param) if str(self).startswith(self.param) else str(self)
        return ApiError(self.status, message, name, self.code, self.headers)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def internal_error() -> ApiError:
    return ApiError(500, "the server failed on this request; its log has the cause")


def queue_full() -> ApiError:
    return ApiError(429, "the queue is full: try again later", code="queue_full", headers={"Retry-After": "1"})
