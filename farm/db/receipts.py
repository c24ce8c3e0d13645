"""The requests that have been carried out, so that one whose answer was lost can be sent again."""

from sqlalchemy import Connection, delete, select

from farm.db.database import NOW, Database
from farm.db.tables import receipts

_KEPT_SECONDS = 86400


def is_repeat(database: Database, connection: Connection, key: str | None) -> bool:
    """Ask first in the change's own transaction, so that the receipt stands or falls with it."""
    if key is None:
        return False
    old = select(receipts.c.key).where(receipts.c.created_at < NOW - _KEPT_SECONDS).limit(100)
    connection.execute(delete(receipts).where(receipts.c.key.in_(old.with_for_update(skip_locked=True))))
    first = database.insert(receipts).values(key=key, created_at=NOW).on_conflict_do_nothing()
    return connection.scalar(first.returning(receipts.c.key)) is None
