"""Find the files of the model that a user named."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from farm import __version__
from farm.errors import InputError
from farm.frontends.description import Description
from farm.frontends.files import (
    PADDLE_SUFFIXES,
    PARAMETERS_SUFFIX,
    SAVED_MODEL_FILE,
    check_weights,
    describe,
    find_entry,
    model_files,
)
from farm.host.digests import FileMemory, start_reading
from farm.models import hub
from farm.records.signature import Signature
from farm.records.spec import FrontendName

_PLAIN_STEMS = ("model", "saved_model", "inference")
_TOPIC = f"model {__version__}"


@dataclass(frozen=True)
class LocalModel:
    path: Path
    files: dict[str, Path]  # by their paths inside the model's folder, the model's own included
    signature: Signature
    frontend: FrontendName | None = None  # None for ONNX
    chosen: str | None = None  # a SavedModel's signature

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files.values())


def locate_model(source: str | os.PathLike[str]) -> Path:
    """The model's file on this machine. One on the Hugging Face hub is downloaded, with its data."""
    text = os.fspath(source)
    if text.startswith(hub.SCHEME):
        return _download_model(text)
    if re.match(r"\w+://", text):
        raise InputError(
            f"cannot read {text.partition(':')[0]}:// URLs", "pass a file or hf://OWNER/REPO/PATH"
        )
    return Path(text).expanduser()


def read_model(
    source: str | os.PathLike[str], memory: FileMemory, signature: str | None = None
) -> LocalModel:
    """`signature` names one of a SavedModel's."""
    path = locate_model(source)
    with _reading(path):
        frontend, entry = _find(path, signature)
        return _read_other(frontend, entry, signature, memory) if frontend else _read_onnx(path, memory)


def read_signature(source: str | os.PathLike[str], signature: str | None = None) -> Signature:
    """The model's inputs and outputs, for which its weights need not be there."""
    from farm.models.onnx_file import open_model, signature_of

    path = locate_model(source)
    with _reading(path):
        frontend, entry = _find(path, signature)
        return describe(frontend, entry, signature).signature if frontend else signature_of(open_model(path))


def _find(path: Path, signature: str | None) -> tuple[FrontendName | None, Path]:
    frontend, entry = find_entry(path) or (None, path)
    if signature is not None and frontend != "tensorflow" and entry.exists():
        raise InputError(f"--signature is for a TensorFlow SavedModel, and {path} is not one", "drop it")
    return frontend, entry


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror}", "check the file"
        ) from None


def _read_other(frontend: FrontendName, entry: Path, signature: str | None, memory: FileMemory) -> LocalModel:
    topic = f"{_TOPIC} {frontend} {signature!r}"
    known = memory.recall(topic, entry)
    started = None if known else start_reading(entry)
    found = Description.model_validate(known) if known else describe(frontend, entry, signature)
    files = model_files(frontend, entry, found.needs_weights)  # listed anew: an asset may have been added
    if not known:
        check_weights(files, found)
        memory.remember(topic, entry, found.to_json(), files.values(), started)
    return LocalModel(entry, files, found.signature, frontend, found.chosen)


def _read_onnx(path: Path, memory: FileMemory) -> LocalModel:
    if known := memory.recall(_TOPIC, path):
        files = {name: path.parent / name for name in known["files"]}
        return LocalModel(path, files, Signature.model_validate(known["signature"]))

    from farm.models.onnx_file import external_files, open_model, signature_of

    started = start_reading(path)
    model = open_model(path)
    files = {path.name: path, **external_files(path, model)}
    signature = signature_of(model)
    fact = {"files": list(files), "signature": signature.to_json()}
    memory.remember(_TOPIC, path, fact, files.values(), started)
    return LocalModel(path, files, signature)


def default_name(source: str | os.PathLike[str]) -> str:
    """The file's name or, where that says nothing, its repository's or folder's."""
    text = os.fspath(source)
    path = Path(text).absolute()
    if text.startswith(hub.SCHEME):
        owned, _, file = hub.split_name(text)
        repository = owned.partition("/")[2]
        return repository if not file or path.stem in _PLAIN_STEMS else f"{repository}-{path.stem}"
    if path.is_dir():  # TensorFlow Serving numbers a model's versions
        is_plain = path.name in _PLAIN_STEMS or path.name.isdecimal()
        return (path.parent.name if is_plain else "") or path.name or "model"
    return (path.parent.name if path.stem in _PLAIN_STEMS else "") or path.stem


def _download_model(text: str) -> Path:
    repository, revision, file = hub.split_name(text)
    if not file:
        raise InputError(
            f"{text} does not name a file on the hub",
            "write hf://OWNER/REPO/PATH, as in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
        )
    if file.lower().endswith(".pt2"):
        raise InputError(
            f"{text} can run code when it is loaded, and the farm never runs a repository's code",
            "if you trust it, download it and submit the file",
        )
    path = hub.download(repository, revision, file)
    for location in _files_beside(path, repository, revision, Path(file).parent):
        hub.download(repository, revision, (Path(file).parent / location).as_posix())
    return path


def _files_beside(path: Path, repository: str, revision: str | None, folder: Path) -> list[str]:
    if path.suffix in PADDLE_SUFFIXES:
        return [path.stem + PARAMETERS_SUFFIX] if describe("paddle", path, None).needs_weights else []
    if path.name == SAVED_MODEL_FILE:
        files = map(Path, hub.list_files(repository, revision))
        inside = (file.relative_to(folder) for file in files if file.is_relative_to(folder))
        return [file.as_posix() for file in inside if file.parts[0] in ("variables", "assets")]
    from farm.models.onnx_file import external_locations, open_model

    return [] if find_entry(path) else external_locations(path, open_model(path))
