"""What the torch front end made on this machine, so that it makes nothing twice."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.errors import on_os_error
from farm.host import locks

_RECEIPT = "receipt.json"  # written last, so that an interrupted entry does not count
_IN_USE_SECONDS = 3600  # a submit may still be uploading an entry that it used this long ago


class ExportCache:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder = folder
        self._most_bytes = most_bytes
        self._made: set[str] = set()

    def get(self, key: str, make: Callable[[Path], Any], *, anew: bool = False) -> tuple[Path, Any]:
        """The folder that `make` filled, and the JSON value that it returned."""
        entry = self.folder / key
        with on_os_error(f"cannot write to {self.folder}", "make room there, or move FARM_HOME"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with locks.lock(entry.with_suffix(".lock")):
                receipt = None if anew and key not in self._made else _receipt_of(entry)
                if receipt is None:
                    receipt = self._make(entry, make)
                    self._made.add(key)
                os.utime(entry / _RECEIPT)
        return entry, receipt["result"]

    def _make(self, entry: Path, make: Callable[[Path], Any]) -> dict[str, Any]:
        shutil.rmtree(entry, ignore_errors=True)
        self._trim()
        entry.mkdir()
        try:
            receipt = {"result": make(entry), "files": _stamps(entry)}
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        (entry / _RECEIPT).write_text(json.dumps(receipt))
        return dict(json.loads(json.dumps(receipt)))  # as a later call will see it

    def _trim(self) -> None:
        """Remove the entries that were used longest ago, until the rest fit."""
        entries = []
        for entry in self.folder.glob("*/"):
            with suppress(OSError):  # another submit is removing it
                files = [file.stat() for file in entry.iterdir()]
                used = max((file.st_mtime for file in files), default=0)
                entries.append((used, sum(file.st_size for file in files), entry))
        total = sum(size for _, size, _ in entries)
        for used, size, entry in sorted(entries):
            if total <= self._most_bytes or used > time.time() - _IN_USE_SECONDS:
                break
            if held := locks.try_lock(entry.with_suffix(".lock")):
                with held:
                    shutil.rmtree(entry, ignore_errors=True)
                total -= size


def _receipt_of(entry: Path) -> dict[str, Any] | None:
    """None also if one of the entry's files was changed or removed."""
    with suppress(OSError, ValueError):
        receipt: dict[str, Any] = json.loads((entry / _RECEIPT).read_bytes())
        if receipt["files"] == _stamps(entry):
            return receipt
    return None


def _stamps(entry: Path) -> dict[str, list[int]]:
    files = {file.name: file.stat() for file in entry.iterdir() if file.name != _RECEIPT}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items()}
