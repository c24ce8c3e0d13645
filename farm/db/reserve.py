"""Room that is set aside beside a SQLite file, since on a full disk SQLite cannot even read or delete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.db.connections import Connections
from farm.errors import UnreachableError

_BYTES = 8 << 20  # twice what the write-ahead log holds between checkpoints
_LEAST_FREE_BYTES = 1 << 20
_PIECE_BYTES = 1 << 18


def set_aside(database: Connections) -> None:
    if database.is_sqlite:
        _fill(_path(database), leave_free=_BYTES)  # what is less than that may be on loan


@contextmanager
def lent(database: Connections) -> Iterator[None]:
    """Give the room up for a while, if the disk is short of it."""
    path = _path(database)
    if not database.is_sqlite or _free(path) >= _BYTES:
        yield
        return
    with suppress(OSError):
        path.unlink()
    try:
        yield
    except UnreachableError as error:
        if error.code != "database" or _free(path) >= _LEAST_FREE_BYTES:
            raise
        hint = "its disk is full, and so is the room kept for `farm gc`: free 8 MiB there, and run it again"
        raise UnreachableError(error.message, hint, code=error.code) from None
    finally:
        _fill(path, leave_free=_LEAST_FREE_BYTES)


def _fill(path: Path, leave_free: int) -> None:
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        size = min(_BYTES - file.seek(0, os.SEEK_END), _free(path) - leave_free)
        for left in range(size, 0, -_PIECE_BYTES):
            # Zeros would take no room where a file system compresses.
            file.write(os.urandom(min(left, _PIECE_BYTES)))


def _free(path: Path) -> int:
    return shutil.disk_usage(path.parent).free


def _path(database: Connections) -> Path:
    return Path(f"{database.url.database}.reserve")
