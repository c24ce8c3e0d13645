"""Turn a PyTorch model into ONNX on this machine, and have PyTorch answer the samples.

Workers get only the ONNX and the answers, so none of them needs PyTorch or loads a pickle.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from farm.errors import InputError, on_os_error
from farm.frontends.torch_process import TorchProcess
from farm.host.digests import FileMemory
from farm.models.repository import PARTS, Repository, is_repository, open_repository
from farm.models.source import read_model
from farm.records.base import digest_of
from farm.records.profile import Sizes
from farm.records.request import Request
from farm.records.signature import Signature
from farm.records.spec import Blob, Origin
from farm.settings import Settings
from farm.submit.export_cache import ExportCache
from farm.submit.live_modules import LiveModel

_MODEL_FILE, _ANSWERS_FILE = "model.onnx", "answers.npz"


@dataclass(frozen=True)
class Export:
    source: str  # with its commit, if it is on the hub
    path: Path
    origin: Origin
    model: Mapping[str, Any] | LiveModel  # as the front end is told of it
    repository: Repository | None = None

    @property
    def key(self) -> str:
        return self.path.parent.name

    @property
    def kind(self) -> str:
        """The front end's module for it."""
        return "repositories" if self.repository else "programs"

    @property
    def generates(self) -> bool:
        return self.origin.task == "text-generation" or self.origin.part == "decoder"


class Exporter:
    def __init__(
        self, settings: Settings, scratch: Path, tell: Callable[[str], None] = lambda _: None
    ) -> None:
        self.cache = ExportCache(settings.home / "exports", settings.blob_cache)
        self.process = TorchProcess(settings, self.cache.folder / "torch.log")
        self.tell = tell
        self._settings = settings
        self._scratch = scratch
        self._open = cache(open_repository)
        self._live: dict[str, LiveModel] = {}
        self._exports: dict[object, Export] = {}

    def close(self) -> None:
        self.process.close()

    def adopt(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with a name in the place of their live model, and with its samples by input name."""
        live = LiveModel(options["model"], options)
        name = f"<{live.name}{f' {len(self._live) + 1}' if self._live else ''}>"
        self._live[name] = live
        return {**options, "model": name, "name": options.get("name") or live.name, "samples": live.samples}

    def is_in_parts(self, request: Request) -> bool:
        repository = self._repository(request)
        return bool(repository and repository.parts(request.task or repository.task))

    def export(self, request: Request) -> Export | None:
        """None for a model that is not PyTorch's."""
        key = (request.model, request.task, request.part, request.preprocessor, request.force)
        if key not in self._exports:
            if repository := self._repository(request):
                self._exports[key] = self._from_repository(request, repository)
            elif request.task or request.part:
                flag = "--task" if request.task else "--part"
                raise InputError(
                    f"{flag} is for a transformers model, and {request.model} is not one", "drop it"
                )
            elif request.model in self._live:
                self._exports[key] = self._from_live(request.model, self._live[request.model])
            elif request.model.lower().endswith(".pt2") and Path(request.model).expanduser().is_file():
                self._exports[key] = self._from_file(request, Path(request.model).expanduser().absolute())
        return self._exports.get(key)

    def signature_of(self, export: Export) -> Signature:
        return read_model(export.path, FileMemory.of(self._settings)).signature

    def preprocessor(self, request: Request) -> Repository | None:
        return self._open(request.preprocessor) if request.preprocessor else self._repository(request)

    def origin(self, request: Request) -> Origin | None:
        export = self.export(request)
        if not (export or request.preprocessor):
            return None
        named = request.preprocessor and self._open(request.preprocessor).source
        origin = export.origin if export else Origin()
        return origin.model_copy(update={"preprocessor": named, "columns": request.column})

    def answers(
        self, export: Export, samples: Mapping[Path, Blob], request: Request
    ) -> tuple[tuple[Path, ...], tuple[str, ...]]:
        """A file for each sample, which is empty if PyTorch does not run it; and notes for the job."""
        paths, notes = [], []
        for number, (sample, blob) in enumerate(samples.items()):
            folder, reason = self._answer(export, sample, blob, request)
            paths.append(folder / _ANSWERS_FILE)
            notes += [f"PyTorch does not run sample {number}: {reason}"] if reason else []
        if len(notes) < len(paths):
            notes.insert(0, "the reference for the samples is PyTorch's own output")
        return tuple(paths), tuple(notes)

    def made_up(self, export: Export, shapes: Sizes, request: Request) -> list[Path]:
        """A sample in these shapes, so that the exporter is checked even where the user gave no data."""
        if isinstance(export.model, LiveModel):
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            export.model.make_up(shapes, str(folder))
        else:
            arguments = {"model": export.model, "shapes": shapes}
            folder, _ = self.cache.get(
                digest_of("made up", export.key, shapes),
                lambda folder: self.process.call(f"{export.kind}.make_up", **arguments, folder=str(folder)),
                anew=request.force,
            )
        return list(folder.glob("*.npz"))

    def digests(self, files: Mapping[str, Path], request: Request) -> dict[str, str]:
        memory, found = FileMemory.of(self._settings, anew=request.force), {}
        for name, path in files.items():
            with on_os_error(f"cannot read {path}", "check the file"):
                found[name] = memory.digest(path).sha256
        return found

    def folder_of(self, files: Mapping[str, Path]) -> str:
        """Links to these files alone, so that the front end reads nothing that a key leaves out."""
        folder = self._scratch / digest_of({name: str(path) for name, path in files.items()})
        with on_os_error(f"cannot write to {folder}", "make room, or set TMPDIR"):
            folder.mkdir(exist_ok=True)
            for name, path in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    (folder / name).symlink_to(path)
        return str(folder)

    def _repository(self, request: Request) -> Repository | None:
        if request.model in self._live or not is_repository(request.model):
            return None
        repository = self._open(request.model)
        repository.check(request.task, self._is_built_in)
        return repository

    def _is_built_in(self, repository: Repository) -> bool:
        if not self.process.is_available:
            return False
        names = {"model_type": repository.config.get("model_type"), "architecture": repository.architecture}
        key = digest_of("built in", self.process.version, names)
        return bool(self.cache.get(key, lambda _: self.process.call("loading.is_built_in", **names))[1])

    def _from_repository(self, request: Request, repository: Repository) -> Export:
        task, part = request.task or repository.task, request.part
        if part not in (repository.parts(task) or [None]):
            if repository.parts(task):
                raise InputError(f"{request.model} has two parts", f"give --part {' or '.join(PARTS)}")
            raise InputError(f"for {task}, {request.model} is one engine and has no parts", "drop --part")
        self.process.require(request.model)
        preprocessor = self.preprocessor(request) or repository
        choices = {
            "task": task,
            "part": part,
            "architecture": repository.architecture if task == repository.task else None,
        }
        files = [self.digests(f, request) for f in (repository.model_files, preprocessor.preprocessor_files)]
        model = choices | {
            "folder": self.folder_of(repository.model_files),
            "preprocessor": self.folder_of(preprocessor.preprocessor_files),
        }
        what = f"the {part} of {request.model}" if part else request.model
        path = self._exported("repositories", model, [files, choices], f"{what} for {task}", request)
        origin = Origin(exporter=self.process.version, commit=repository.commit, task=task, part=part)
        return Export(repository.source, path, origin, model, repository)

    def _from_file(self, request: Request, file: Path) -> Export:
        self.process.require("a .pt2 file")
        model = {"path": str(file)}
        path = self._exported("programs", model, self.digests({"": file}, request), request.model, request)
        return Export(request.model, path, Origin(exporter=self.process.version), model)

    def _from_live(self, name: str, live: LiveModel) -> Export:
        """Nothing tells whether a module's code has changed, so it is exported each time."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        with on_os_error(f"cannot write to {folder}", "make room, or set TMPDIR"):
            live.export(folder)
        return Export(name, folder / _MODEL_FILE, Origin(exporter=live.version), live)

    def _exported(
        self, kind: str, model: Mapping[str, Any], key: object, what: str, request: Request
    ) -> Path:
        def make(folder: Path) -> None:
            self.tell(f"exporting {what}")
            self.process.call(f"{kind}.export", model=model, folder=str(folder))

        folder, _ = self.cache.get(digest_of(kind, self.process.version, key), make, anew=request.force)
        return folder / _MODEL_FILE

    def _answer(self, export: Export, sample: Path, blob: Blob, request: Request) -> tuple[Path, str | None]:
        if isinstance(export.model, LiveModel):
            folder = tempfile.mkdtemp(dir=self._scratch)
            return Path(folder), export.model.answer(str(sample), request.freeze, folder)
        arguments = {"model": export.model, "sample": str(sample), "frozen": request.freeze}
        return self.cache.get(
            digest_of("answer", export.key, blob, request.freeze),
            lambda folder: self.process.call(f"{export.kind}.answer", **arguments, folder=str(folder)),
            anew=request.force,
        )
