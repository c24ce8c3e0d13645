"""HTTP to `farm serve`: the token, the check that both sides agree, errors, and patience with an outage."""

import json
import random
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import urllib3
from pydantic import ValidationError
from urllib3.exceptions import HTTPError, LocationParseError, SSLError

from farm import __version__
from farm.errors import AccessError, FarmError, InputError, UnreachableError
from farm.host.addresses import is_loopback
from farm.records import protocol
from farm.records.base import Record
from farm.records.results import Failure
from farm.terminal import tell
from farm.units import format_size

T = TypeVar("T")
R = TypeVar("R", bound=Record)
OUTAGE_SECONDS = 60  # once the server has answered, it is given this long to restart
_FIRST_CONTACT_SECONDS = 1
_TIMEOUT = urllib3.Timeout(connect=10, read=300)  # the server may have to hash a large file first
_QUICK_TIMEOUT = urllib3.Timeout(connect=5, read=20)
_KINDS: dict[int, type[FarmError]] = {
    401: AccessError,
    403: AccessError,
    426: protocol.VersionError,
    500: FarmError,
}
_warned: set[str] = set()


class OutageError(UnreachableError):
    """The same request may get through a moment later."""

    code = "server"
    pause = 0.0  # that the server asked for


class Link:
    """Threads may share it. It follows no redirect, so the token goes to no other address."""

    def __init__(self, url: str, token: str | None) -> None:
        address = _address(url)
        self._url = address.url.rstrip("/")
        self._has_answered = False
        self._headers = {
            protocol.PROTOCOL_HEADER: protocol.format_spoken(protocol.SPOKEN),
            protocol.RELEASE_HEADER: __version__,
            "User-Agent": f"trt-farm/{__version__}",
        }
        is_local = is_loopback((address.host or "").strip("[]"))
        if token := (token or "").strip():
            if re.search(r"[\x00-\x1f\x7f]", token):
                raise InputError("FARM_TOKEN has a line break or a control character in it", "copy it again")
            self._headers["Authorization"] = f"Bearer {token.encode(errors='replace').decode('latin-1')}"
            if address.scheme == "http" and not is_local and self._url not in _warned:
                _warned.add(self._url)
                tell(
                    f"warning: FARM_TOKEN goes to {address.netloc} over plain HTTP, where others on the "
                    "network can read it; put a TLS proxy in front of the server, and use https://"
                )
        self._pools = _pools(address, is_local)

    def __str__(self) -> str:
        return self._url

    def call(
        self,
        method: str,
        path: str,
        body: Record | Mapping[str, Any] | None = None,
        *,
        is_patient: bool = True,
    ) -> Any:
        """Send JSON and get JSON. Each try has the same key, so the server carries the request out once."""
        # What is left at its default is not sent, so an older server refuses only an option that is used.
        fields = body.model_dump(mode="json", exclude_defaults=True) if isinstance(body, Record) else body
        content = None if fields is None else json.dumps(fields, separators=(",", ":")).encode()
        if content and len(content) > protocol.MOST_BODY_BYTES:
            raise protocol.too_large_error(format_size(len(content)))
        headers = {"Content-Type": "application/json", protocol.KEY_HEADER: secrets.token_hex(16)}

        def once() -> Any:
            with self.open(method, path, content, headers, is_quick=not is_patient) as answer:
                return json.loads(answer.data)

        return self.patiently(once) if is_patient else once()

    def patiently(self, action: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Try again through an outage. It counts from the last time that `progress` moved."""
        since, reached, pause = None, progress(), 0.1
        while True:
            try:
                return action()
            except OutageError as error:
                if since is None or progress() > reached or error.pause:
                    since, reached, pause = time.monotonic(), max(reached, progress()), 0.1
                if time.monotonic() - since > (
                    OUTAGE_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS
                ):
                    raise
                time.sleep((error.pause or pause) * random.uniform(1, 1.5))
                pause = min(2 * pause, 2)

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        content: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        is_quick: bool = False,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """One try. It yields only an answer that is a success, with its body still to be read."""
        try:
            answer = self._pools.request(
                method,
                f"{self._url}/api{path}",
                body=content,
                headers={**self._headers, **(headers or {})},
                timeout=_QUICK_TIMEOUT if is_quick else _TIMEOUT,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                self._check(answer)
                yield answer
            except BaseException:
                answer.close()
                raise
            finally:
                answer.release_conn()
        except HTTPError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: HTTPError) -> UnreachableError:
        cause = error.__cause__ or (error.args[-1] if error.args else error)
        said = f"cannot reach the farm at {self}: {getattr(cause, 'strerror', None) or cause}"
        if isinstance(error, SSLError) and (not self._has_answered or "CERTIFICATE" in said):
            hint = "check FARM_URL; if the certificate is from your own authority, name that in SSL_CERT_FILE"
            return UnreachableError(said, hint, code="server")
        return OutageError(said, "check FARM_URL, and that `farm serve` runs there")

    def _check(self, answer: urllib3.BaseHTTPResponse) -> None:
        if protocol.PROTOCOL_HEADER not in answer.headers:
            raise self._not_ours(answer)
        self._has_answered = True
        theirs = protocol.parse_spoken(answer.headers[protocol.PROTOCOL_HEADER])
        release = answer.headers.get(protocol.RELEASE_HEADER, "unknown")
        if mismatch := protocol.mismatch_error(protocol.SPOKEN, __version__, theirs, release):
            raise mismatch
        if answer.status < 300:
            return
        failure = Failure(
            code="server", message=f"the farm at {self} answered {answer.status}", hint="see its log"
        )
        with suppress(ValueError, LookupError, TypeError):
            failure = Failure.model_validate(json.loads(answer.data)["error"])
        if answer.status in (408, 429) and failure.code != "quota":
            busy = OutageError(failure.message, failure.hint, code=failure.code)
            busy.pause = 0.5 if answer.status == 429 else 0
            raise busy
        if failure.code == "no-route":
            raise protocol.server_is_older_error(f"the server, of release {release}, cannot do this")
        kind = _KINDS.get(answer.status, InputError if answer.status < 500 else UnreachableError)
        # A name that is not found has the code that it has on the other back end.
        raise kind(failure.message, failure.hint, code=None if failure.code == "not-found" else failure.code)

    def _not_ours(self, answer: urllib3.BaseHTTPResponse) -> FarmError:
        said = f"{self} answered {answer.status}"
        if answer.status in (408, 429, 502, 503, 504) and "Content-Security-Policy" not in answer.headers:
            return OutageError(f"the proxy at {said}", "check that `farm serve` runs behind it")
        if "connect-src 'self'; form-action 'self'" in answer.headers.get("Content-Security-Policy", ""):
            return protocol.server_is_older_error(f"the server at {self} is of a release that takes no jobs")
        hint = "FARM_URL is the address of `farm serve`, at which a browser shows the dashboard"
        if location := answer.get_redirect_location():
            said, hint = f"{said}, which leads to {location}", "set FARM_URL to the farm's own address"
        elif answer.status == 413:
            hint = "lift the limit that the proxy in front of the farm puts on a request's size"
        return UnreachableError(f"{said}, and not as a farm does", hint, code="server")


def parsed(kind: type[R], answer: Any) -> R:
    try:
        return kind.model_validate(answer)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        said = f"this client, of release {__version__}, cannot read the {field} that the server gave"
        raise protocol.VersionError(said, "upgrade the client") from None


def _address(url: str) -> urllib3.util.Url:
    with suppress(LocationParseError):
        address = urllib3.util.parse_url(url.strip())
        if address.auth:
            raise InputError("FARM_URL has a login in it", "take that out, and put the token in FARM_TOKEN")
        if address.scheme in ("http", "https") and address.host and not (address.query or address.fragment):
            return address
    raise InputError("FARM_URL is not a server's address", "write https://HOST or http://HOST:PORT")


def _pools(address: urllib3.util.Url, is_local: bool) -> urllib3.PoolManager:
    from urllib.request import getproxies, proxy_bypass

    proxy = None if is_local or proxy_bypass(address.netloc or "") else getproxies().get(address.scheme or "")
    if proxy is None:
        return urllib3.PoolManager(maxsize=8)
    try:
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
        return urllib3.ProxyManager(parts.url, proxy_headers=login, maxsize=8)
    except HTTPError:
        hint = "write http://HOST:PORT, or list the farm's host in NO_PROXY"
        raise InputError(f"{(address.scheme or '').upper()}_PROXY is not an HTTP proxy", hint) from None
