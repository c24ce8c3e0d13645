"""A real server in a thread, and clients that have only its address and a token."""

import os
import socket
import threading
import time
from contextlib import suppress

from farm import Farm
from farm.client.direct import DirectBackend
from farm.db import tokens
from tests.support.fleet import start_farm, until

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


class ServerProcess:
    """A real `farm serve`, which keeps its port when it is killed and started again."""

    def __init__(self, folder, variables):
        folder.mkdir(exist_ok=True)
        self._folder, self._variables = folder, variables | {"FARM_HOME": str(folder / "home")}
        self.port = 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = start_farm(self._folder, self._variables, "serve", "--port", self.port)
        line = self.process.stdout.readline()
        assert line.startswith("dashboard: "), self.process.stderr.read()
        self.url = line.split()[1].removesuffix("/")
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self):
        self.process.kill()
        assert "Traceback" not in (errors := self.process.communicate()[1]), errors


class Relay:
    """Passes connections on to a local port, and counts their bytes. It can stall, or keep to a rate."""

    def __init__(self, port, bytes_a_second=None):
        self._port, self._rate = port, bytes_a_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._flows = threading.Event()
        self._free_at = 0
        self.stall_after(float("inf"))

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def stall_after(self, size):
        self.carried, self._limit = 0, size
        self._flows.set()

    @property
    def is_stalled(self):
        return not self._flows.is_set()

    def resume(self):
        self._limit = float("inf")
        self._flows.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                sink.sendall(buffer[:size])
                self.carried += size
                if self.carried > self._limit:
                    self._flows.clear()
                self._flows.wait()
                if self._rate:
                    self._free_at = max(self._free_at, time.monotonic() - 0.02) + size / self._rate
                    time.sleep(max(self._free_at - time.monotonic(), 0))
        for end in (sink, source):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
