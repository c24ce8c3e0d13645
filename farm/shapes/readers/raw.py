"""Samples as people keep them: texts, images and WAV files. They need a preprocessor to become inputs."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from farm.errors import InputError, did_you_mean, listed, on_os_error
from farm.shapes.inputs import ModelInputs
from farm.shapes.readers.entry import MAX_LINE, shown, too_long
from farm.shapes.readers.numbers import sizes_in
from farm.units import counted

MAX_TEXTS = 1_000_000
MAX_TEXT_BYTES = 256 << 20
MAX_MEDIA = 1_000  # of more files, this many are read
MEDIA = dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "images")
MEDIA[".wav"] = "audio"
_OTHER_AUDIO = (".mp3", ".flac", ".ogg", ".m4a", ".opus")
_TEXTS = (".txt", ".text", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_DATA = (".npz", ".npy", ".pb")
_MAX_FILES = 2_000_000
# The usual names of columns, pairs first.
_COLUMNS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis")),
    *(("question", "context"), ("query", "passage"), ("query", "document")),
    *((name,) for name in ("text", "sentence", "prompt", "query", "question", "content", "input")),
)

Row = tuple[int, Any]  # with its line


@dataclass(frozen=True)
class RawSamples:
    kind: str  # "texts", "images" or "audio"
    items: list[Any] = field(default_factory=list)  # each a tuple of one text or two, or a file's path
    places: list[tuple[Path, int]] = field(default_factory=list)  # of the texts
    warnings: list[str] = field(default_factory=list)

    def place(self, index: int) -> str:
        return "{}, line {}".format(*self.places[index])

    def unpaired(self) -> "RawSamples":
        places = [place for place, item in zip(self.places, self.items, strict=False) for _ in item]
        return (
            replace(self, items=[(t,) for item in self.items for t in item], places=places)
            if places
            else self
        )

    @classmethod
    def joined(cls, samples: Iterable["RawSamples"]) -> list["RawSamples"]:
        """One for each kind."""
        kinds: dict[str, RawSamples] = {}
        for raw in samples:
            whole = kinds.setdefault(raw.kind, cls(raw.kind))
            whole.items.extend(raw.items)
            whole.places.extend(raw.places)
            whole.warnings.extend(raw.warnings)
        return list(kinds.values())


def read_raw(sample: object, model: ModelInputs, columns: Sequence[str] = ()) -> RawSamples | None:
    """None leaves it to the readers of arrays and shape logs."""
    if not isinstance(sample, str | os.PathLike):
        return None
    path = Path(sample)
    with on_os_error(f"{path} cannot be read", "check the path"):
        if path.is_dir():
            return _read_folder(path, model, columns)
        if not path.is_file():
            return None
        if path.suffix.lower() in (*MEDIA, *_OTHER_AUDIO):
            return _media(path, [path])
        return _read_texts(path, model, columns) if path.suffix.lower() in _TEXTS else None


def _read_folder(folder: Path, model: ModelInputs, columns: Sequence[str]) -> RawSamples | None:
    """Images or audio if it has any, so that their labels or transcripts do no harm."""
    files = sorted(islice(_files_under(folder), _MAX_FILES))
    if any(file.suffix.lower() in _DATA for file in files):
        return None
    if media := [file for file in files if file.suffix.lower() in (*MEDIA, *_OTHER_AUDIO)]:
        return _media(folder, media)
    texts = (_read_texts(file, model, columns) for file in files if file.suffix.lower() in _TEXTS)
    return next(iter(RawSamples.joined(filter(None, texts))), None)


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield from (path for name in names if name[0] != "." and (path := Path(parent, name)).is_file())


def _media(where: Path, files: Sequence[Path]) -> RawSamples:
    known = [file for file in files if file.suffix.lower() in MEDIA]
    if not known:
        raise InputError(f"{files[0]} is not a WAV file", "convert it, as in: ffmpeg -i sound.mp3 sound.wav")
    kinds = {MEDIA[file.suffix.lower()] for file in known}
    if len(kinds) > 1:
        raise InputError(f"{where} holds both images and audio", "name a folder that has only one kind")
    warnings = []
    if others := len(files) - len(known):
        warnings.append(f"{where}: only WAV audio is read, so {counted(others, 'file')} went unused")
    if len(known) > MAX_MEDIA:
        warnings.append(f"{where} has {len(known):,} files, of which {MAX_MEDIA:,} are read, at even steps")
        known = [known[index * len(known) // MAX_MEDIA] for index in range(MAX_MEDIA)]
    return RawSamples(kinds.pop(), [str(file.absolute()) for file in known], warnings=warnings)


def _read_texts(path: Path, model: ModelInputs, columns: Sequence[str]) -> RawSamples | None:
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8-sig") as file, _decoding(path):
        lines = _lines(path, file)
        rows: Iterator[Row]
        if suffix in (".csv", ".tsv"):
            rows = _table_rows(path, lines)
        elif suffix in (".txt", ".text"):
            rows = enumerate(lines, 1)
        else:
            rows = _json_rows(path, file, lines)
        head = list(islice(rows, 1))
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


def _table_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    skipped, header = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    is_tsv = path.suffix.lower() == ".tsv"
    delimiter = "\t" if is_tsv else max(",;\t|", key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # A quote in a file of tab-separated values is most often just a part of its text.
    quoting = csv.QUOTE_NONE if is_tsv and not header.startswith('"') else csv.QUOTE_MINIMAL
    reader = csv.reader(chain([header], lines), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    try:
        names = [name.strip() for name in next(reader, [])]
        for row in reader:
            line = skipped + reader.line_num
            if len(names) == 1:  # its commas need no quotes
                row = [delimiter.join(row)]
            if any(cell.strip() for cell in row[len(names) :]):
                raise InputError(
                    f"{path}, line {line} has {len(row)} cells, and the header has {len(names)}",
                    f"put a text in quotes if it has {delimiter!r} in it",
                )
            if any(cell.strip() for cell in row):
                yield line, dict(zip(names, chain(row, [""] * len(names)), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}", "check its quotes") from error


def _json_rows(path: Path, file: Any, lines: Iterator[str]) -> Iterator[Row]:
    is_one_list = path.suffix.lower() == ".json" and file.read(4096).lstrip().startswith("[")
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
    if usual := asked or next((found for found in _COLUMNS if names.keys() >= set(found)), None):
        return [names[name.lower()] for name in usual]
    wordy = [name for name, cell in row.items() if isinstance(cell, str) and any(map(str.isalpha, cell))]
    if len(wordy) != 1:
        raise InputError(
            f"it is not clear which column of {path} holds the text",
            f"name it with --column NAME, or a pair with --column NAME,NAME; {there}",
        )
    return wordy


def _collect(path: Path, rows: Iterable[Row], columns: Sequence[str]) -> RawSamples:
    found, empty = RawSamples("texts"), []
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
        found.items.append(texts)
        found.places.append((path, line))
        if len(found.items) > MAX_TEXTS:
            raise InputError(f"{path} has over {MAX_TEXTS:,} texts, which is the limit", "use a part of it")
    if not found.items:
        raise InputError(f"{path} has no text in it", "write one text on each line, below any header")
    if path.suffix.lower() in (".txt", ".text"):  # blank lines at its end are no texts
        empty = [line for line in empty if line < found.places[-1][1]]
    if empty:
        others = f"; likewise {counted(len(empty) - 1, 'other line')}" if len(empty) > 1 else ""
        found.warnings.append(f"{path}, line {empty[0]} has an empty text, and is left out{others}")
    return found
