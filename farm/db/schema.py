"""Which schema the database has, and bringing it up to date."""

from sqlalchemy import Connection, inspect, text

from farm.db.connections import Connections
from farm.errors import UnreachableError

# Revisions are numbered, so that an older release can tell a newer schema without loading Alembic.
REVISION = "0004"
_UPGRADE_LOCK = 0x6661726D


def require_current(database: Connections) -> None:
    with database.reading() as connection:
        found = _revision(connection)
    if found == REVISION:
        return
    _refuse_newer(database, found)
    if not database.is_sqlite:
        has = f"schema {found}, and this release needs {REVISION}" if found else "no tables yet"
        raise UnreachableError(f"the database {database} has {has}", "run `farm db upgrade`", code="schema")
    upgrade(database)


def upgrade(database: Connections) -> str | None:
    """Apply the missing migrations, and return the revision that was there before."""
    from alembic import command
    from alembic.config import Config

    if database.is_sqlite:
        _use_write_ahead_log(database)
    with database.transaction(may_be_slow=True) as connection:
        if not database.is_sqlite:
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _UPGRADE_LOCK})
        found = _revision(connection)
        _refuse_newer(database, found)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "farm.migrations:.")
        command.upgrade(config, REVISION)
    return found


def _use_write_ahead_log(database: Connections) -> None:
    from filelock import FileLock

    # Changing the journal mode does not wait for other connections, as other statements do.
    with database.reading() as connection, FileLock(f"{database.url.database}.lock"):
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))  # type: ignore[no-any-return]


def _refuse_newer(database: Connections, found: str | None) -> None:
    if found is not None and found > REVISION:
        raise UnreachableError(
            f"the database {database} has schema {found}, newer than this release's {REVISION}",
            "upgrade trt-farm on this machine",
            code="schema",
        )
