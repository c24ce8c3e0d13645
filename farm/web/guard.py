"""What every request passes before its route sees it, and the headers of every answer."""

import asyncio

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from farm import __version__
from farm.errors import FarmError
from farm.records import protocol
from farm.web import limits
from farm.web.access import Caller, Gate
from farm.web.failures import answer_error
from farm.web.names import routed_path

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
    protocol.PROTOCOL_HEADER: protocol.format_spoken(protocol.SPOKEN),
    protocol.RELEASE_HEADER: __version__,
}
_ONLY_READ = "/api/queries/"  # these take POST, since what they ask does not fit in an address


class Guard:
    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate
        self._rates = limits.Rates()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_head, path = scope["method"] == "HEAD", routed_path(scope)
        is_upload = scope["method"] == "PUT" and path.startswith("/api/uploads/")
        # The server has the first scope, and so leaves out the body of an answer to HEAD.
        scope = {**scope, "path": path, "method": "GET" if is_head else scope["method"]}
        scope["state"] = {"is_head": is_head}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if is_upload:  # or gigabytes that were refused would still be read to their end
                    headers["Connection"] = "close"
            await send(message)

        try:
            scope["state"]["caller"] = await self._admit(scope, is_upload)
        except FarmError as error:
            return await answer_error(Request(scope), error)(scope, receive, send_with_headers)
        bounded = receive if scope["method"] == "GET" else _bounded(receive, is_upload)
        return await self._app(scope, bounded, send_with_headers)

    async def _admit(self, scope: Scope, is_upload: bool) -> Caller:
        headers = Headers(scope=scope)
        if spoken := headers.get(protocol.PROTOCOL_HEADER):
            theirs = (protocol.parse_spoken(spoken), headers.get(protocol.RELEASE_HEADER, "unknown"))
            if mismatch := protocol.mismatch_error(*theirs, protocol.SPOKEN, __version__):
                raise mismatch
        if scope["path"] == "/healthz" and scope["method"] == "GET":
            return Caller()
        caller = await run_in_threadpool(self._gate.admit, headers)
        if caller.name:
            self._rates.count(caller.name)
        if scope["method"] != "GET" and not scope["path"].startswith(_ONLY_READ):
            caller.as_writer()  # here as well as in each route, and before any of the body is read
        if not is_upload and (size := int(headers.get("content-length", 0))) > protocol.MOST_BODY_BYTES:
            raise protocol.too_large_error(f"{size:,} bytes")
        return caller


def _bounded(receive: Receive, is_upload: bool) -> Receive:
    """A body may neither stall nor, if it gave no length, grow past the limit."""
    size = 0

    async def bounded() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout(limits.SILENT_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408) from None
        if not is_upload and (size := size + len(message.get("body", b""))) > protocol.MOST_BODY_BYTES:
            raise HTTPException(413)
        return message

    return bounded
