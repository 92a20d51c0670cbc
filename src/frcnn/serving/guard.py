"""Who may ask, and how much: checked before a request's body is read."""

import asyncio
import base64
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from frcnn.serving import limits

_PUBLIC_PATHS = ("/", "/page.js")  # they ask for the token, and say nothing of the model
_LINGER = 5  # seconds


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._accepted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope["method"] == "POST"
        try:
            self._check(Headers(scope=scope), scope["path"], is_work=is_work)
        except HTTPException as refusal:
            await _refuse(refusal, receive, send)
            return
        self._accepted += is_work
        try:
            await self._app(scope, _limited(receive), send)
        except asyncio.CancelledError:  # by a second Ctrl-C; uvicorn would print a traceback for each request
            await JSONResponse({"detail": "The server was stopped."}, 503)(scope, receive, send)
        finally:
            self._accepted -= is_work

    def _check(self, headers: Headers, path: str, *, is_work: bool) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # Any web site can point a name of its own at this machine, but it cannot know the token.
        if self._token is None and not _is_loopback(host):
            raise HTTPException(403, "The Host header is not this machine. Use 127.0.0.1, or serve with a token.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "The Origin header is another site, whose pages may not use this server.")
        if (
            self._token
            and path not in _PUBLIC_PATHS
            and not secrets.compare_digest(_token(headers), self._token.encode())
        ):
            message = "The token is missing or wrong. Send it as 'Authorization: Bearer TOKEN', or as a password."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        _check_length(int(headers.get("content-length", 0)))
        if is_work and self._accepted >= limits.MAX_REQUESTS:
            message = f"The queue is full: its limit is {limits.MAX_REQUESTS} requests. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})


async def _refuse(refusal: HTTPException, receive: Receive, send: Send) -> None:
    """Answers at once, but lets the upload end: a client that is cut off reports a broken pipe and not the answer."""
    response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _token(headers: Headers) -> bytes:
    """A bearer's, or the password of basic authentication, which is all that Label Studio can send."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
    return credentials.strip().encode()


def _check_length(length: int) -> None:
    if length > limits.MAX_BYTES:
        raise HTTPException(413, f"The request is over the limit of {limits.MAX_BYTES:,} bytes. Send a smaller file.")


def _limited(receive: Receive) -> Receive:
    """A body need not state its length, and one that stalls would keep its place in the queue for ever."""
    length = 0

    async def receive_limited() -> Message:
        nonlocal length
        try:
            async with asyncio.timeout(limits.MAX_SILENCE):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"The upload stalled for {limits.MAX_SILENCE:g} s. Send it again.") from None
        length += len(message.get("body", b""))
        _check_length(length)
        return message

    return receive_limited
