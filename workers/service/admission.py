"""Who may build now: by the memory that builds expect to need, and one timed build to a GPU.

Each build has a folder whose name holds its place in line and its memory, and whose lock shows that its
process is alive. So every worker that shares the home takes part, and a killed one blocks nobody.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from farm.host import locks
from farm.records.capabilities import Gpu

_ADMITTED = "admitted"
_SHARED_GPU_LOCKS = Path("/run/lock/trt-farm")  # for containers to mount, since each has its own /tmp
_TEMPORARY = Path(tempfile.gettempdir())  # fixed now, since a build moves its own temporary folder


class Ticket:
    def __init__(self, folder: Path, admission: "Admission") -> None:
        self.folder = folder
        self._admission = admission

    def is_admitted(self) -> bool:
        return self._admission.admit(self.folder)


class Admission:
    def __init__(self, home: Path, budget: int) -> None:
        self._folder = home / "work"
        self._guard = home / "work.lock"
        self._budget = budget

    @contextmanager
    def ticket(self, memory: int, priority: int) -> Iterator[Ticket]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with locks.lock(self._guard):
            folder = self._folder / f"{priority}{time.time_ns():020}-{memory}"
            folder.mkdir()
            alive = locks.lock(folder)
        with alive:
            try:
                yield Ticket(folder, self)
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def admit(self, own: Path) -> bool:
        """The most urgent goes first, then the earliest; a build larger than the budget runs alone."""
        self.sweep()
        with locks.lock(self._guard):
            if (own / _ADMITTED).exists():
                return True
            living = filter(locks.is_held, self._folder.iterdir())
            ahead = [f for f in living if f.name < own.name or (f / _ADMITTED).exists()]
            if ahead and sum(int(f.name.split("-")[1]) for f in (*ahead, own)) > self._budget:
                return False
            (own / _ADMITTED).touch()
            return True

    def sweep(self) -> None:
        """Remove the folders of builds that were killed."""
        if not self._folder.exists():
            return
        with locks.lock(self._guard):
            folders = list(self._folder.iterdir())
        for folder in folders:
            if not locks.is_held(folder):
                shutil.rmtree(folder, ignore_errors=True)


def gpu_lock(gpu: Gpu) -> Path:
    """Held alone while tactics or engines are timed, and shared by those who only run an engine."""
    folder = _SHARED_GPU_LOCKS if os.access(_SHARED_GPU_LOCKS, os.W_OK) else _TEMPORARY
    return folder / f"trt-farm-{gpu.uuid}.lock"
