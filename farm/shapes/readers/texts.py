"""Texts, or pairs of them: one on each line of a file, or in a column of a table or of JSON Lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from farm.errors import InputError, did_you_mean, listed
from farm.shapes.inputs import ModelInputs
from farm.shapes.readers.entry import MAX_LINE, shown, too_long
from farm.shapes.readers.numbers import sizes_in
from farm.units import counted

MAX_TEXTS = 1_000_000
MAX_TEXT_BYTES = 256 << 20
_HEADER_WITHIN = 20  # lines
_NAME = re.compile(r"[\w.:()/-]*( [\w.:()/-]+){0,2}")  # of a column
_QUOTED = re.compile(r'\A"|(?<![^\t\n])"[^"\t]*""')  # the header, or a cell with a doubled quote
_PLAIN = (".txt", ".text")
# The usual names of columns, pairs first.
_COLUMNS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis")),
    *(("question", "context"), ("query", "passage"), ("query", "document")),
    *((name,) for name in ("text", "sentence", "prompt", "query", "question", "content", "input")),
)

Row = tuple[int, Any]  # with its line


@dataclass(frozen=True)
class Texts:
    texts: list[tuple[str, ...]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_texts(path: Path, model: ModelInputs, columns: Sequence[str]) -> Texts | None:
    """None for a shape log."""
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8-sig") as file, _decoding(path):
        lines = _lines(path, file)
        rows: Iterator[Row]
        if suffix in (".csv", ".tsv"):
            wanted = {name.lower() for name in columns or chain(*_COLUMNS)}
            rows = _table_rows(path, lines, lambda name: name.lower() in wanted or model.knows(name))
        elif suffix in _PLAIN:
            rows = enumerate(lines, 1)
        else:
            rows = _json_rows(path, file, lines)
        head = list(islice(rows, 1))
        if head and str(head[0][1]).startswith('{"shapes"'):
            return None
        if head and isinstance(first := head[0][1], Mapping):
            if not columns and _is_shape_log(first, model):
                return None
            columns = _text_columns(path, first, columns)
        _check_size(path)
        return _collect(path, chain(head, rows), columns)


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, which is the limit", "use a part of it")


def _lines(path: Path, file: Any) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise too_long(f"{path}, line {number}")
        if "\0" in line:
            raise _not_utf8(path)
        if number == 1 and line.startswith("version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull`")
        yield line.lstrip("\N{BYTE ORDER MARK}")  # files that were joined end to end have them in the middle


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise _not_utf8(path) from None


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text", "save it as UTF-8")


def _find_header(head: Sequence[str], is_known: Callable[[str], bool], usual: str) -> tuple[str, int]:
    """The delimiter, and how many lines of titles lie above the header.

    It is the first row with a known name in it, or else the first that is as wide as most rows are.
    """
    named, wide = [], []
    for place, delimiter in enumerate(dict.fromkeys(usual + ",;\t|")):
        rows = [_names(next(csv.reader([line], delimiter=delimiter), [])) for line in head]
        widths = [sum(map(bool, row)) for row in rows]
        named += [
            (index, -widths[index], place, delimiter)
            for index, row in enumerate(rows)
            if any(map(is_known, row)) and (index == 0 or all(map(_NAME.fullmatch, row)))
        ]
        for width, count in Counter(filter(None, widths)).most_common(1):
            is_table = width > 1 and count >= 0.8 * sum(map(bool, widths)) - 2  # commas in prose are uneven
            first = next(i for i, own in enumerate(widths) if own >= (width if is_table else 1))
            wide.append((not is_table, first, place, delimiter))
    if named:
        return min(named)[3], min(named)[0]
    return (min(wide)[3], min(wide)[1]) if wide else (usual, 0)


def _names(row: Sequence[str]) -> list[str]:
    return [cell.strip().lstrip("# ") for cell in row]


def _table_rows(path: Path, lines: Iterator[str], is_known: Callable[[str], bool]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = list(islice(lines, _HEADER_WITHIN))
    delimiter, skipped = _find_header(head, is_known, "\t" if path.suffix.lower() == ".tsv" else ",")
    # A quote among tab-separated values is most often just a part of its text.
    is_bare = delimiter == "\t" and not _QUOTED.search("".join(head[skipped:]))
    reader = csv.reader(
        chain(head[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in "".join(head[skipped : skipped + 1]),
        strict=True,
    )
    try:
        names = _names(next(reader, []))
        for row in reader:
            line = skipped + reader.line_num
            if len(names) == 1:  # its commas need no quotes
                row = [delimiter.join(row)]
            if any(cell.strip() for cell in row[len(names) :]):
                raise InputError(
                    f"{path}, line {line} has {len(row)} cells, and the header has {len(names)}",
                    f"put a text in quotes if it has {delimiter!r} in it",
                )
            if "".join(row).strip().strip("\x1a") and _names(row) != names:
                yield line, dict(zip(names, chain(row, [""] * len(names)), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}", "check its quotes") from error


def _json_rows(path: Path, file: Any, lines: Iterator[str]) -> Iterator[Row]:
    is_one_list = re.match(r"\s*\[" if path.suffix.lower() == ".json" else r"\s*\[\s*\{", file.read(4096))
    file.seek(0)
    if is_one_list:
        _check_size(path)
        yield from enumerate(_parsed(file.read(), str(path)), 1)
        return
    for number, line in enumerate(lines, 1):
        if (text := line.strip().removesuffix(",")) and not text.startswith(("#", "//")):
            yield number, _parsed(text, f"{path}, line {number}")


def _parsed(text: str, where: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        hint = 'write one object on each line, such as {"text": "Hello"}'
        raise InputError(f"{where} is not JSON: {error}", hint) from error


def _is_shape_log(row: Mapping[str, Any], model: ModelInputs) -> bool:
    return any(
        name.strip().lower() == "shapes"
        or (isinstance(cell, dict) and "polygraphy_class" in cell)
        or (isinstance(cell, str) and model.knows(name) and sizes_in(cell) is not None)
        for name, cell in row.items()
    )


def _text_columns(path: Path, row: Mapping[str, Any], asked: Sequence[str]) -> list[str]:
    names = {name.strip().lower(): name for name in row}
    there = f"its columns are {listed(map(shown, row))}"
    if len(asked) > 2:
        raise InputError("--column takes one name, or two for a pair", there)
    for name in asked:
        if name.lower() not in names:
            raise InputError(f"{path} has no column {name}", did_you_mean(name, row) + there)
    if usual := asked or next((found for found in _COLUMNS if names.keys() >= set(found)), ()):
        return [names[name.lower()] for name in usual]
    wordy = [name for name, cell in row.items() if isinstance(cell, str) and any(map(str.isalpha, cell))]
    if len(wordy) != 1:
        raise InputError(
            f"it is not clear which column of {path} holds the text",
            f"name it with --column NAME, or a pair with --column NAME,NAME; {there}",
        )
    return wordy


def _collect(path: Path, rows: Iterable[Row], columns: Sequence[str]) -> Texts:
    found, empty = Texts(), []
    for line, row in rows:
        cells = [row.get(name) for name in columns] if isinstance(row, Mapping) else row
        cells = cells if isinstance(cells, list) else [cells]
        if not 1 <= len(cells) <= 2 or not all(isinstance(cell, str | None) for cell in cells):
            raise InputError(
                f"{path}, line {line}: {shown(row)} is not a text or a pair of texts",
                "give each row the same columns, and name those of the text with --column",
            )
        texts = tuple((cell or "").rstrip("\r\n\x1a") for cell in cells)
        if not all(text.strip() for text in texts):
            empty.append(line)
            continue
        found.texts.append(texts)
        found.lines.append(line)
        if len(found.texts) > MAX_TEXTS:
            raise InputError(f"{path} has over {MAX_TEXTS:,} texts, which is the limit", "use a part of it")
    if not found.texts:
        raise InputError(f"{path} has no text in it", "write one text on each line, below any header")
    if path.suffix.lower() in _PLAIN:  # blank lines at its end are no texts
        empty = [line for line in empty if line < found.lines[-1]]
    if empty:
        others = f"; likewise {counted(len(empty) - 1, 'other line')}" if len(empty) > 1 else ""
        found.warnings.append(f"{path}, line {empty[0]} has an empty text, and is left out{others}")
    return found
