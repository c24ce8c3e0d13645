"""A real server in a thread, and clients that have only its address and a token."""

import os
import socket
import threading

from farm import Farm
from farm.client.direct import DirectBackend
from farm.db import tokens
from tests.support.fleet import until

TESTER = "tester"


class Served:
    """`farm` is the operator's view of what is served."""

    def __init__(self, farm, wrap=lambda app: app):
        import httpx
        import uvicorn

        from farm.web.app import make_app

        self.farm = farm
        self.backend = DirectBackend(farm.settings)
        self.app = make_app(self.backend)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        config = uvicorn.Config(wrap(self.app), log_config=None, lifespan="off", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)
        self._secrets = {}

    def __enter__(self):
        self._thread.start()
        until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._http.close()
        self._server.should_exit = True
        self._thread.join()
        self.backend.database.close()

    def token(self, name, **options):
        if name not in self._secrets:
            self._secrets[name] = tokens.create(self.farm.database, name, **options)
        return self._secrets[name]

    def variables(self, name):
        return {"FARM_URL": self.url, "FARM_TOKEN": self.token(name)}

    def client(self, name):
        """Its home is the test's own, and so not the server's."""
        return Farm(url=self.url, token=self.token(name), home=f"home-of-{name}")

    def request(self, name, method, path, headers=(), **options):
        login = {"Authorization": f"Bearer {self.token(name)}"} if name else {}
        return self._http.request(method, path, headers=login | dict(headers), **options)


def through_server(served, monkeypatch):
    """With `pytest --remote`, a test's client goes through the server. It is its operator too, for `gc`."""
    database = os.environ.get("FARM_DATABASE_URL") or f"sqlite:///{served.farm.settings.home}/farm.db"
    for name, value in (served.variables(TESTER) | {"FARM_DATABASE_URL": database}).items():
        monkeypatch.setenv(name, value)
    return Farm()
