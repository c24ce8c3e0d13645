"""Locks on files and folders. One passes to a child with its descriptor, and ends with its last holder."""

import fcntl
import os
from pathlib import Path
from typing import Self


class Lock:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)


def lock(path: Path, *, shared: bool = False) -> Lock:
    """Wait for the lock."""
    descriptor = _open(path)
    fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return Lock(descriptor)


def try_lock(path: Path, *, shared: bool = False) -> Lock | None:
    return _try(_open(path), shared)


def try_lock_open(descriptor: int) -> Lock | None:
    """For a file that the caller has opened. It is closed if somebody else has the lock."""
    return _try(descriptor, shared=False)


def is_held(path: Path) -> bool:
    """Whether somebody has the lock to themselves."""
    try:
        got = _try(os.open(path, os.O_RDONLY), shared=True)
    except FileNotFoundError:
        return False
    if got:
        got.close()
    return got is None


def _try(descriptor: int, shared: bool) -> Lock | None:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return Lock(descriptor)


def _open(path: Path) -> int:
    # Read access is enough to lock, so a file that another user made will do.
    create = 0 if path.exists() else os.O_CREAT
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o644)
