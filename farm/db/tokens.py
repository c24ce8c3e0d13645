"""Tokens for `farm serve`. Only their hashes are stored."""

import hashlib
import re
import secrets
from datetime import datetime
from typing import Literal

from sqlalchemy import case, select, update

from farm.db.database import NOW, Database
from farm.db.tables import tokens
from farm.errors import InputError, did_you_mean
from farm.records.base import Record

_LONGEST_SECONDS = 100 * 366 * 86400
_STATE = case(
    (tokens.c.revoked_at.is_not(None), "revoked"), (tokens.c.expires_at <= NOW, "expired"), else_="active"
)
_TOKENS = select(*(column for column in tokens.c if column.name != "digest"), _STATE.label("state"))


class Token(Record):
    name: str
    state: Literal["active", "expired", "revoked"]
    read_only: bool
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


def create(database: Database, name: str, *, read_only: bool = False, seconds: float | None = None) -> str:
    """Returns the secret. A name whose token has ended may be given again, and keeps its jobs."""
    if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
        raise InputError(
            f"{name[:80]!r} cannot name a token",
            "use up to 64 letters, digits and . _ - @ +, starting with a letter or digit",
        )
    if seconds is not None and seconds > _LONGEST_SECONDS:
        raise InputError("a token cannot expire after more than 100 years", "leave --expires out")
    secret = f"farm_{secrets.token_hex(32)}"
    fresh = {
        "digest": _digest(secret.encode()),
        "read_only": read_only,
        "created_at": NOW,
        "expires_at": None if seconds is None else NOW + seconds,
        "revoked_at": None,
    }
    insert = database.insert(tokens).values(name=name, **fresh)
    upsert = insert.on_conflict_do_update(index_elements=["name"], set_=fresh, where=_STATE != "active")
    with database.transaction() as connection:
        if connection.scalar(upsert.returning(tokens.c.name)) is None:
            raise InputError(
                f"there is a token {name} already", f"to replace it, first run `farm token revoke {name}`"
            )
    return secret


def revoke(database: Database, name: str) -> Token:
    names = [token.name for token in listed(database)]
    if name not in names:
        raise InputError(
            f"there is no token {name}", f"{did_you_mean(name, names)}`farm token list` lists them"
        )
    database.write(
        update(tokens).where(tokens.c.name == name, tokens.c.revoked_at.is_(None)).values(revoked_at=NOW)
    )
    return next(token for token in listed(database) if token.name == name)


def listed(database: Database) -> list[Token]:
    return [Token.model_validate(row._asdict()) for row in database.rows(_TOKENS.order_by(tokens.c.name))]


def find(database: Database, secret: bytes) -> Token | None:
    for row in database.rows(_TOKENS.where(tokens.c.digest == _digest(secret))):
        return Token.model_validate(row._asdict())
    return None


def any_made(database: Database) -> bool:
    return bool(database.rows(select(tokens.c.name).limit(1)))


def _digest(secret: bytes) -> str:
    # A secret has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret).hexdigest()
