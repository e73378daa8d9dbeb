"""Who is served: callers with the key, if there is one, and no web page that was not allowed."""

import contextlib
import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from .errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # of the web pages that may call, as browsers write them; "*" is any
    local: bool = True  # whether the server listens on a loopback address

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty")
        for origin in set(self.origins) - {"*"}:
            scheme, _, host = origin.partition("://")
            if not scheme or not host or "/" in host:
                raise ValueError(f"an origin looks like https://example.com or http://localhost:3000, not {origin!r}")

    def check_page(self, headers: Mapping[str, str]) -> None:
        """A browser names the page in Origin. For an image or a script, it only says that the page is foreign."""
        origin = headers.get("origin")
        if origin is None and headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ApiError(403, "requests from web pages are refused; see --allow-origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise ApiError(403, f"requests from the web page {origin:.100} are refused; see --allow-origin")
        # A page can pass for one of our own, by making its domain resolve to this machine. Host then gives it away.
        host = headers.get("host", "localhost")
        if self.local and self.api_key is None and not self._is_our_name(host):
            raise ApiError(403, f"{host:.100} is not this server's name: use 127.0.0.1, or start it with --api-key")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        sent = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(each.encode("latin-1"), self.api_key.encode()) for each in sent):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _is_our_name(self, host: str) -> bool:
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name != "localhost":
                ipaddress.ip_address(name)  # an address is nobody's domain
            return True
        return False
