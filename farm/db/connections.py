"""Connections to SQLite or PostgreSQL, whatever schema it has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from farm.errors import InputError, UnreachableError, on_os_error
from farm.host.stops import ctrl_z, stopped_users_of
from farm.settings import Settings, redact


class Connections:
    def __init__(self, settings: Settings, idle_connections: int = 2) -> None:
        self.url = _parse_url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        if self.is_sqlite:
            self.engine = _open_sqlite(self.url)
        else:
            from farm.db.postgresql import open_postgresql

            self.engine = open_postgresql(self.url, settings.lease_seconds, idle_connections)

    def __str__(self) -> str:
        return redact(self.url.render_as_string(hide_password=True))

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        # SQLite also locks its file when the first connection opens, and when the last one closes.
        guard = ctrl_z.deferring() if self.is_sqlite else nullcontext()
        with guard, self._plain_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def transaction(self, *, may_be_slow: bool = False) -> Iterator[Connection]:
        with ctrl_z.deferring(), self._plain_errors(), self.engine.begin() as connection:
            limits: AbstractContextManager[None] = nullcontext()
            if self.is_sqlite:
                # Take the write lock first: a reader that turns writer fails instead of waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif may_be_slow:
                from farm.db.postgresql import without_limits

                limits = without_limits(connection)
            with limits:
                yield connection

    def close(self) -> None:
        """Drop the open connections, as a process must before it forks. New ones open on use."""
        with ctrl_z.deferring():
            self.engine.dispose()

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (exc.IntegrityError, exc.DataError):
            raise
        except exc.DBAPIError as error:
            cause = redact(str(error.orig).strip().partition("\n")[0])
            raise UnreachableError(
                f"cannot use the database {self}: {cause}", self._hint(cause), code="database"
            ) from None

    def _hint(self, cause: str) -> str:
        if not self.is_sqlite:
            return "check FARM_DATABASE_URL and that the server runs; `farm doctor` checks all parts"
        if "locked" not in cause:
            return "check that its disk has room and its folder can be written, or set another FARM_HOME"
        if stopped := " ".join(map(str, stopped_users_of(Path(self.url.database or "")))):
            return f"a stopped process has it open: resume it with `fg` or `kill -CONT {stopped}`"
        return "another program is writing to it: let that finish, and try again"


def _parse_url(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.home / "farm.db"))
    hint = "write postgresql://USER:PASSWORD@HOST/NAME or sqlite:////path/to/farm.db"
    try:
        url = make_url(settings.database_url)
    except (exc.ArgumentError, ValueError):
        raise InputError("FARM_DATABASE_URL is not a URL", hint) from None
    if "@" in (url.host or ""):
        raise InputError("FARM_DATABASE_URL has an @ in its password", "write that @ as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError("FARM_DATABASE_URL names neither PostgreSQL nor a SQLite file", hint)
    return url


def _open_sqlite(url: URL) -> Engine:
    folder = Path(url.database or "").parent
    hint = "set FARM_HOME to a folder that you can write to"
    with on_os_error(f"cannot make {folder}", hint, UnreachableError):
        folder.mkdir(parents=True, exist_ok=True)
    engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None}, max_overflow=60)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")

    return engine
