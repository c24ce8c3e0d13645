"""Connections to PostgreSQL that never wait for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, Connection, Engine, create_engine, event

T = TypeVar("T")
_POLL_SECONDS = 0.1
_DEFAULTS = {
    "connect_timeout": "4",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}


class _Connection(psycopg.Connection[Any]):
    """TCP's timeouts miss a server that is stalled, since its kernel still answers. So do its own."""

    patience: float | None = None  # seconds without a word from the server

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        if self.patience is None:
            return super().wait(gen, *arguments, **options)
        # Only the ping of a pooled connection runs outside a transaction, and it waits for no lock.
        seconds = self.patience / 5 if self.autocommit else self.patience
        return super().wait(self._unless_silent(gen, seconds), _POLL_SECONDS)

    def _unless_silent(self, gen: PQGen[T], seconds: float) -> PQGen[T]:
        silent_polls = 0  # not the clock, which runs on while this process itself is stopped
        try:
            wanted = next(gen)
            while silent_polls * _POLL_SECONDS < seconds:
                ready = yield wanted
                silent_polls = 0 if ready else silent_polls + 1
                wanted = gen.send(ready)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        self.close()
        raise psycopg.OperationalError(f"no answer in {seconds:.0f} s")


def open_postgresql(url: URL, lease_seconds: float, idle_connections: int = 2) -> Engine:
    unset = {name: value for name, value in _DEFAULTS.items() if name not in url.query}
    engine = create_engine(
        url, connect_args=unset, pool_pre_ping=True, pool_size=idle_connections, max_overflow=30
    )
    # Each limit outlasts the one before: a frozen worker loses its locks, a wait for a lock ends, and only
    # then does the server count as stalled.
    idle, lock_wait, patience = max(lease_seconds, 10), lease_seconds * 1.2, max(lease_seconds * 4 / 3, 2)

    @event.listens_for(engine, "do_connect")
    def connect(_: Any, __: Any, arguments: Any, options: Any) -> _Connection:
        connection = _Connection.connect(*arguments, **options)
        connection.patience = patience
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(idle * 1000)}")
        connection.execute(f"SET lock_timeout = {int(lock_wait * 1000)}")
        connection.commit()
        return connection

    return engine


@contextmanager
def without_limits(connection: Connection) -> Iterator[None]:
    """For a transaction that may rightly take long."""
    own: Any = connection.connection.driver_connection
    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
    patience, own.patience = own.patience, None
    try:
        yield
    finally:
        own.patience = patience
