"""A file that one thread writes while another reads it, so that hashing keeps pace with a transfer."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from farm.host import locks
from farm.store.base import CHUNK_BYTES

UPLOADS_FOLDER = "uploads"
_KEPT_SECONDS = 86400


class CutShortError(Exception):
    """The writer stopped before the end."""


class GrowingFile:
    """What an earlier transfer left in it stays. It is locked while it is open."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.size = os.fstat(descriptor).st_size
        self._descriptor = descriptor
        self._has_grown = threading.Condition()
        self._has_stopped = False

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """None means that another transfer has it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        if locks.try_lock_open(descriptor) is None:
            return None
        with suppress(FileNotFoundError):  # the last one to have it may have moved it since it was opened
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return cls(path, descriptor)
        os.close(descriptor)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def append(self, *pieces: bytes) -> None:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        with self._has_grown:
            self.size += sum(map(len, pieces))
            self._has_grown.notify()

    def stop(self) -> None:
        """Nothing more will be written."""
        with self._has_grown:
            self._has_stopped = True
            self._has_grown.notify()

    def chunks(self, total: int) -> Iterator[bytes]:
        """The content from its start, as it comes."""
        position = 0
        while position < total:
            end = min(position + CHUNK_BYTES, total)
            with self._has_grown:
                while self.size < end and not self._has_stopped:
                    self._has_grown.wait()
                if self._has_stopped and self.size < total:
                    raise CutShortError
            yield os.pread(self._descriptor, end - position, position)
            position = end


def drop_idle_uploads(home: Path) -> None:
    drop_idle((home / UPLOADS_FOLDER).glob("*"))


def drop_idle(paths: Iterator[Path]) -> None:
    """Remove what transfers left that nobody came back for."""
    for path in paths:
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS and not locks.is_held(path):
                path.unlink()
