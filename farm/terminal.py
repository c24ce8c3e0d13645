"""The terminal that commands and transfers share, and a transfer's progress bar on it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from farm.text import clean
from farm.units import format_size

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, TaskID

_WORTH_SHOWING_BYTES = 4 << 20
_guard = threading.Lock()


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 100_000  # a pipe gets each row on one line
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def tell(text: str) -> None:
    print(clean(text), file=sys.stderr, flush=True)


class Meter:
    """How far one file has come. On a terminal that is a bar, and elsewhere a line when it starts."""

    def __init__(self, verb: str, name: str, total: int, task: "TaskID | None") -> None:
        self.name = name
        self.done = 0
        self._line = (
            f"{verb} {name}, {format_size(total)}" if task is None and total >= _WORTH_SHOWING_BYTES else ""
        )
        self._total = total
        self._task = task

    def start_at(self, done: int) -> None:
        if self._line and done < self._total:
            tell(self._line + (f", of which {format_size(done)} came before" if done else ""))
            self._line = ""
        self.advance(done - self.done)

    def advance(self, size: int) -> None:
        self.done += size
        if self._task is not None:
            _bars().update(self._task, completed=self.done)


@contextmanager
def metered(verb: str, name: str, total: int) -> Iterator[Meter]:
    if total < _WORTH_SHOWING_BYTES or not sys.stderr.isatty():
        yield Meter(verb, name, total, None)
        return
    with _guard:
        task = _bars().add_task(clean(f"{verb} {name}"), total=total)
        _bars().start()
        _bars().refresh()  # inside the table of jobs, starting draws nothing
    try:
        yield Meter(verb, name, total, task)
    finally:
        with _guard:
            _bars().remove_task(task)
            if not _bars().tasks:
                _bars().stop()


@cache
def _bars() -> "Progress":
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console(True),
        transient=True,
        redirect_stdout=False,
    )
