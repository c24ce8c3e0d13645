"""A database of this release's schema, and the little SQL that differs between SQLite and PostgreSQL."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Double, Executable, Row, Table
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from farm.db.connections import Connections
from farm.db.schema import require_current
from farm.settings import Settings


class _Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(_Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


NOW = _Now()  # by the database's clock, since machines' clocks disagree


class Database(Connections):
    def __init__(self, settings: Settings, *, check_schema: bool = True, idle_connections: int = 2) -> None:
        super().__init__(settings, idle_connections)
        if check_schema:
            require_current(self)

    def rows(self, query: Executable) -> "Sequence[Row[*tuple[Any, ...]]]":
        with self.reading() as connection:
            return connection.execute(query).all()

    def column(self, query: Executable) -> list[Any]:
        return [row[0] for row in self.rows(query)]

    def write(self, statement: Executable) -> None:
        """Run one statement as a transaction of its own."""
        with self.transaction() as connection:
            connection.execute(statement)

    def insert(self, table: Table) -> Any:
        """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
        if self.is_sqlite:
            from sqlalchemy.dialects import sqlite

            return sqlite.insert(table)
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)
