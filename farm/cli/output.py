"""Writing to the terminal. Nothing here reads users' text as markup or lets its escapes through."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError
from farm.records.results import Failure
from farm.settings import redact
from farm.terminal import console as console
from farm.text import clean

if TYPE_CHECKING:
    from rich.table import Table

_STYLES = {"red": "31", "green": "32", "yellow": "33", "cyan": "36", "bold": "1", "dim": "2"}
STATE_STYLES = {
    "queued": "dim",
    "running": "cyan",
    "succeeded": "green",
    "cached": "green",
    "failed": "red",
    "cancelled": "yellow",
}


def say(text: object = "", *, style: str | None = None, stderr: bool = False) -> None:
    """Print a line, never wrapped, so that a command in it can be pasted."""
    stream = sys.stderr if stderr else sys.stdout
    line = clean(text)
    if style in _STYLES and stream.isatty() and not console(stderr).no_color:
        line = f"\x1b[{_STYLES[style]}m{line}\x1b[0m"
    print(line, file=stream, flush=True)


def warn(warnings: Iterable[str], *, stderr: bool = True) -> None:
    for warning in warnings:
        say(f"warning: {warning}", style="yellow", stderr=stderr)


def print_json(value: Any) -> None:
    """Print JSON values and records."""
    print(json.dumps(value, indent=2, default=lambda record: record.to_json()), flush=True)


def print_error(error: FarmError | Failure, *, stderr: bool = True) -> None:
    say(_labelled("error:", redact(error.message)), style="red", stderr=stderr)
    if error.hint:
        say(_labelled("hint: ", error.hint), stderr=stderr)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(make_table(columns, rows))


def make_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        grid.add_column(Text(clean(column)), overflow="fold")
    for row in rows:
        cells = (clean("" if cell is None else cell) for cell in row)
        grid.add_row(*(Text(cell, style=STATE_STYLES.get(cell, "")) for cell in cells))
    return grid


def _labelled(label: str, text: str) -> str:
    return f"{label} " + text.replace("\n", "\n" + " " * (len(label) + 1))
