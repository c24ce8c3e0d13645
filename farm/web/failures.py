"""How an error is answered."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from sqlalchemy.exc import DataError
from starlette.exceptions import HTTPException

from farm import __version__
from farm.errors import AccessError, FarmError, InputError, UnreachableError
from farm.records import protocol
from farm.records.results import Failure
from farm.web.access import LoginError
from farm.web.limits import SILENT_SECONDS, TooManyError
from farm.web.reader import NotFoundError
from farm.web.rendering import AsciiJson, render

HANDLED = (FarmError, RequestValidationError, HTTPException, DataError, UnicodeEncodeError)
_BY_CODE = {"stalled": 408, "too-large": 413, "version": 426}
_BY_KIND = (
    (LoginError, 401),
    (AccessError, 403),
    (NotFoundError, 404),
    (TooManyError, 429),
    (InputError, 400),
    (UnreachableError, 503),
    (FarmError, 500),
)
_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="trt-farm", charset="UTF-8"'}, 429: {"Retry-After": "1"}}


def answer_error(request: Request, raised: Exception) -> Response:
    error = raised if isinstance(raised, FarmError) else _explained(request, raised)
    status = _BY_CODE.get(error.code) or next(status for kind, status in _BY_KIND if isinstance(error, kind))
    if isinstance(raised, HTTPException) and raised.status_code == 405:
        status = 405
    failure, headers = Failure.of(error), getattr(raised, "headers", None) or _HEADERS.get(status)
    if request.scope["path"].startswith("/api/") or request.scope["path"] == "/metrics":
        return AsciiJson({"error": failure.to_json()}, status, headers)
    if isinstance(error, AccessError):  # a page would lack its style sheet
        return PlainTextResponse(f"error: {failure.message}\nhint:  {failure.hint}\n", status, headers)
    page = render("error.html", failure=failure, is_live=status == 503)
    page.status_code = status
    page.headers.update(headers or {})
    return page


def _explained(request: Request, error: Exception) -> FarmError:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        if problem["loc"][0] != "body":
            return InputError(f"{problem['loc'][-1]}: {problem['msg']}", "correct it in the address")
        return _bad_body(request, f"{'.'.join(map(str, problem['loc'])):.200}: {problem['msg']}")
    if not isinstance(error, HTTPException):
        return _bad_body(request, "the request has a value that the database cannot hold")
    if error.status_code == 400:
        return _bad_body(request, "the body is not JSON, or is nested too deeply")
    if error.status_code == 408:
        return InputError(
            f"nothing came for {SILENT_SECONDS} s", "check the network, and try again", code="stalled"
        )
    if error.status_code == 413:
        return protocol.too_large_error("too many bytes")
    code = "no-route" if protocol.PROTOCOL_HEADER in request.headers else None
    what = "nothing" if error.status_code == 404 else f"no {request.method}"
    return NotFoundError(f"there is {what} at this address", "/api/openapi.json lists the API", code=code)


def _bad_body(request: Request, message: str) -> InputError:
    theirs = request.headers.get(protocol.RELEASE_HEADER, __version__)
    if theirs != __version__:
        return InputError(
            message,
            f"the client is of release {theirs:.40} and the server of {__version__}: upgrade the older",
        )
    return InputError(message, "/api/openapi.json says what the route takes")
