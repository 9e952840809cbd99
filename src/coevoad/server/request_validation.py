"""Middleware that checks a request's host, origin, token and size, and the queue length, before its body is read."""

import asyncio
import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coevoad.errors import CoevoadError

_UPLOAD_TIMEOUT_SECONDS = 30.0
_UNAUTHENTICATED_PATHS = re.compile(r"/|/health|/static/[\w.]+")
_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
]


@dataclass(frozen=True)
class RequestLimits:
    host: str = "127.0.0.1"
    token: str | None = None
    max_queue_size: int = 8
    max_upload_bytes: int = 64_000_000

    def __post_init__(self) -> None:
        if not _is_loopback(self.host) and not self.token:
            raise CoevoadError(f"serving on {self.host} needs a token: set COEVOAD_TOKEN, or pass --token")


class RequestValidationMiddleware:
    def __init__(self, app: ASGIApp, limits: RequestLimits) -> None:
        self._app, self._limits, self._pending_count = app, limits, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if rejection := self._find_error(scope):
            status_code, error_message = rejection
            headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status_code)
            return await JSONResponse({"error": error_message}, status_code, headers)(scope, receive, send)
        received_bytes, is_queued = 0, scope["method"] == "POST"

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            try:
                message = await asyncio.wait_for(receive(), _UPLOAD_TIMEOUT_SECONDS)
            except TimeoutError as error:  # Otherwise a client that hangs would occupy a queue slot indefinitely.
                raise HTTPException(408, f"the upload stalled for {_UPLOAD_TIMEOUT_SECONDS:g} seconds") from error
            received_bytes += len(message.get("body", b""))
            if received_bytes > self._limits.max_upload_bytes:  # A chunked upload declares no length.
                raise HTTPException(413, self._size_limit_message)
            return message

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        self._pending_count += is_queued
        try:
            await self._app(scope, receive_within_limits if is_queued else receive, send_with_security_headers)
        finally:
            self._pending_count -= is_queued

    @property
    def _size_limit_message(self) -> str:
        return f"the upload is over the limit of {self._limits.max_upload_bytes / 10**6:g} MB"

    def _find_error(self, scope: Scope) -> tuple[int, str] | None:
        """Return the status code and message that reject the request, or None if it is valid."""
        headers, limits = Headers(scope=scope), self._limits
        host, origin = headers.get("host", ""), headers.get("origin")
        # Without a token, only the Host check stops DNS rebinding. With one, a reverse proxy may use any host name.
        if not limits.token and not _is_loopback(_parse_hostname(host)):
            return 403, "without a token, this server answers only as localhost: set COEVOAD_TOKEN to use a proxy"
        # This also applies with a token, because a proxy may add the token to a cross-site request.
        if origin is not None and not _is_same_origin(origin, host):
            return 403, f"requests from other sites are refused: Origin {origin!r} does not match Host {host!r}"
        authorization = headers.get("authorization", "").encode("latin-1")
        if (
            limits.token
            and not _UNAUTHENTICATED_PATHS.fullmatch(scope["path"])
            and not hmac.compare_digest(authorization, f"Bearer {limits.token}".encode())
        ):
            return 401, "send the server's token as 'Authorization: Bearer TOKEN'"
        if (length := headers.get("content-length", "")).isdigit() and int(length) > limits.max_upload_bytes:
            return 413, self._size_limit_message
        if scope["method"] == "POST" and self._pending_count >= limits.max_queue_size:
            return 503, "the queue is full: try again shortly"
        return None


def _is_same_origin(origin: str, host: str) -> bool:
    """A browser omits the scheme's default port from Origin, but a proxy may include it in Host."""
    origin, host = origin.lower(), host.lower()
    return f"http://{host}" in (origin, f"{origin}:80") or f"https://{host}" in (origin, f"{origin}:443")


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
