"""Where the server listens."""

import errno
import socket
from contextlib import suppress

import uvicorn

from farm.client.direct import DirectBackend
from farm.errors import InputError
from farm.host.addresses import is_loopback
from farm.settings import Settings
from farm.web.app import make_app

_CONNECTIONS = 10  # to the database, kept open: with many clients, making one would be most of a request


class Server:
    """It listens from the moment it is made, and answers once it runs."""

    def __init__(self, settings: Settings, host: str, port: int) -> None:
        family, address = _resolve(host, port)
        app = make_app(DirectBackend(settings.for_operator("`farm serve`"), idle_connections=_CONNECTIONS))
        self.needs_token: bool = app.state.gate.needs_token()
        if not self.needs_token and not is_loopback(address):
            raise InputError(
                f"{host} can be reached from other machines, and no token is set",
                "run `farm token create NAME`, or set FARM_SERVE_TOKEN to a password, or leave out --host",
            )
        self._config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=5)
        self._socket = _listen(family, address, port)
        shown = f"[{address}]" if family == socket.AF_INET6 else address
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}/"

    def run(self) -> None:
        with self._socket, suppress(KeyboardInterrupt):
            uvicorn.Server(self._config).run([self._socket])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f"--host {host!r} is not an address", "give one of this machine's, or 0.0.0.0 for all of them"
        ) from None
    return min((family, str(address[0])) for family, _, _, _, address in found)


def _listen(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        is_foreign = error.errno == errno.EADDRNOTAVAIL
        raise InputError(
            f"cannot listen on {address}, port {port}: {str(error.strerror).partition(' (')[0]}",
            "give --host an address of this machine" if is_foreign else "choose another with --port",
        ) from None
    # Connections inherit this. Without it, each answer waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
