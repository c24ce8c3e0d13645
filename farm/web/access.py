"""Who is asking, and what they may do."""

import base64
import re
import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers

from farm.db import tokens
from farm.db.database import Database
from farm.errors import AccessError, UnreachableError
from farm.host.addresses import is_loopback
from farm.records.protocol import read_only_error

_ASK = "ask the farm's operator for a new one: `farm token create NAME`"


class LoginError(AccessError):
    code = "unauthorized"


@dataclass(frozen=True)
class Caller:
    name: str | None = None  # None with FARM_SERVE_TOKEN, or with no token
    read_only: bool = True
    is_browser: bool = False

    def as_writer(self) -> str:
        if self.read_only or self.name is None:
            raise read_only_error(self.name)
        if self.is_browser:  # it would send its login along with a request that another site made
            raise AccessError(
                "a browser's login only reads",
                "send the token as `Authorization: Bearer TOKEN`",
                code="read-only",
            )
        return self.name


class Gate:
    def __init__(self, database: Database, serve_token: str | None) -> None:
        self._database = database
        self._serve_token = serve_token
        self._needs_token = bool(serve_token) or tokens.any_made(database)

    def admit(self, headers: Headers) -> Caller:
        scheme, offered = _offered_token(headers.get("authorization", ""))
        if self._serve_token and secrets.compare_digest(offered, self._serve_token.encode()):
            return Caller()
        if not self.needs_token():
            # Any web page can point a name of its own at 127.0.0.1, and would then be let in.
            if is_loopback(re.sub(r":\d*$", "", headers.get("host", "")).strip("[]")):
                return Caller()
            raise AccessError(
                "without a token, this server answers only to localhost",
                "to reach it by another name, or through a proxy, run `farm token create NAME` "
                "or set FARM_SERVE_TOKEN",
            )
        if not offered:
            raise LoginError(
                "this server needs a token",
                "set FARM_TOKEN. In a browser, give the token as the password, with any user name; "
                "from a program, send `Authorization: Bearer TOKEN`",
            )
        token = self._find(offered)
        if token is None:
            raise LoginError("this farm has no such token", f"check FARM_TOKEN and FARM_URL, or {_ASK}")
        if token.state != "active":
            ended = f"{'was revoked' if token.revoked_at else 'expired'} on"
            when = token.revoked_at or token.expires_at
            raise LoginError(
                f"the token {token.name} {ended} {when:%Y-%m-%d at %H:%M} UTC", _ASK, code=token.state
            )
        return Caller(token.name, token.read_only, is_browser=scheme != "bearer")

    def needs_token(self) -> bool:
        """From a farm's first token on, since a proxy in front of it would make everybody look local."""
        try:
            self._needs_token = self._needs_token or tokens.any_made(self._database)
        except UnreachableError:  # nothing can be read now, but for the page that says so
            return False
        return self._needs_token

    def _find(self, secret: bytes) -> tokens.Token | None:
        try:
            return tokens.find(self._database, secret)
        except UnreachableError:  # its message names the database, and this may be a stranger
            hint = "try again in a moment, or tell the farm's operator"
            raise UnreachableError("the server cannot reach its database", hint, code="database") from None


def _offered_token(authorization: str) -> tuple[str, bytes]:
    scheme, _, credentials = authorization.partition(" ")
    if (scheme := scheme.lower()) == "bearer":
        return scheme, credentials.strip().encode("latin-1")  # back to the bytes that were sent
    try:
        return scheme, base64.b64decode(credentials).partition(b":")[2] if scheme == "basic" else b""
    except ValueError:
        return scheme, b""


async def _caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _writer_of(request: Request) -> str:
    return (await _caller_of(request)).as_writer()


TheCaller = Annotated[Caller, Depends(_caller_of)]
Writer = Annotated[str, Depends(_writer_of)]
