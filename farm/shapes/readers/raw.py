"""Samples as people keep them: texts, images and WAV files. They need a preprocessor to become inputs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from farm.errors import InputError, on_os_error
from farm.shapes.inputs import ModelInputs
from farm.shapes.readers.texts import read_texts
from farm.units import counted

MAX_MEDIA = 1_000  # of more files, this many are read
MEDIA = dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "images")
MEDIA[".wav"] = "audio"
_OTHER_AUDIO = (".mp3", ".flac", ".ogg", ".m4a", ".opus")
_TEXTS = (".txt", ".text", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_DATA = (".npz", ".npy", ".pb")
_MAX_FILES = 2_000_000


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
    if (found := read_texts(path, model, columns)) is None:
        return None
    return RawSamples("texts", found.texts, [(path, line) for line in found.lines], found.warnings)
