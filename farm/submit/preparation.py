"""From a request to a build spec, with every check that needs no worker."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from farm.errors import InputError, did_you_mean, on_os_error
from farm.host.digests import FileMemory, hash_file
from farm.host.machine import local_capabilities
from farm.models.repository import PARTS
from farm.models.source import LocalModel, default_name, read_model
from farm.records.budget import Budget
from farm.records.request import Request
from farm.records.shape_request import Observation
from farm.records.signature import Signature
from farm.records.spec import Blob, BuildSpec, Origin, StoredModel
from farm.records.targets import Target
from farm.settings import Settings
from farm.shapes.collect import Collected, collect_shapes
from farm.submit.exports import Export, Exporter
from farm.submit.live_modules import is_live
from farm.submit.made_up import made_up_shapes
from farm.submit.raw_samples import preprocessor_hint, with_raw_samples

_SHAPE_OPTIONS = (
    "dims",
    "min_shapes",
    "opt_shapes",
    "max_shapes",
    "shapes",
    "samples",
    "strategy",
    "max_profiles",
    "headroom",
    "pad",
)


@dataclass(frozen=True)
class _Shapes:
    collected: Collected
    samples: dict[Path, Blob]  # those kept for verification
    answers: tuple[Path, ...]  # PyTorch's, one for each of them
    answer_notes: tuple[str, ...]


@dataclass(frozen=True)
class Prepared:
    """A request that passed its checks. The model is not hashed until `spec` is asked for."""

    request: Request
    model: LocalModel
    target: Target
    source: str  # the model as the user named it, with a repository's commit
    _found: _Shapes
    _origin: Origin | None
    _beside: Mapping[str, Path]  # the preprocessor's files
    _hash: Callable[[Path], Blob]

    @property
    def _shapes(self) -> Collected:
        return self._found.collected

    @property
    def _samples(self) -> dict[Path, Blob]:
        return self._found.samples

    @property
    def answers(self) -> tuple[Path, ...]:
        return self._found.answers

    @property
    def name(self) -> str:
        part = f"-{self.request.part}" if self.request.part else ""
        return self.request.name or default_name(self.request.model)[: 200 - len(part)] + part

    @property
    def samples(self) -> tuple[Path, ...]:
        return tuple(self._samples)

    @property
    def unused_names(self) -> tuple[str, ...]:
        """Names in the shape flags that this model does not have."""
        return self._shapes.unused

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._shapes.warnings

    @property
    def left_out(self) -> tuple[Observation, ...]:
        return self._shapes.left_out

    @property
    def expected_cost(self) -> float:
        """In proportion to the build's time: each further profile costs about half a build."""
        shapes = self._shapes.request
        profiles = len(shapes.profiles) or min(len(shapes.observations), shapes.max_profiles) or 1
        return self.model.bytes * (1 + profiles) / 2

    @cached_property
    def spec(self) -> BuildSpec:
        model = self.model
        files = {name: self._digest(path) for name, path in self._files.items()}
        entry = next(name for name, path in self._files.items() if path == model.path)
        beside = {name: self._digest(path) for name, path in self._beside.items()}
        return BuildSpec(
            model=StoredModel(entry=entry, files=files, frontend=model.frontend, signature=model.chosen),
            signature=self._shapes.signature,
            target=str(self.target),
            shapes=self._shapes.request,
            samples=tuple(self._samples.values()),
            graph=self.request.graph_options(),
            builder=self.request.builder_options(self.target),
            verify=self.request.verify_options(),
            origin=self._origin and self._origin.model_copy(update={"files": beside}),
            answers=tuple(map(self._digest, self.answers)),
            answer_notes=self._found.answer_notes,
            spare_samples=self._shapes.spare,
        )

    @property
    def uploads(self) -> dict[Path, Blob]:
        files = {path: self.spec.model.files[name] for name, path in self._files.items()}
        return files | self._samples | {p: self._digest(p) for p in (*self.answers, *self._beside.values())}

    @cached_property
    def _files(self) -> dict[str, Path]:
        """The entry has a fixed name, so that a renamed file is still the same model."""
        files = dict(self.model.files)
        if not self.model.frontend and "model.onnx" not in files:
            files["model.onnx"] = files.pop(self.model.path.name)
        return files

    def _digest(self, path: Path) -> Blob:
        with on_os_error(f"cannot read {path}", "check the file"):
            return self._hash(path)


class Preparer:
    """Prepares requests, and reads a model or its samples once however many of them share it."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        read_shape_set: Callable[[str], Sequence[Observation]],
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._settings = settings
        self._folder = folder  # for the samples that are kept
        # By `force`, which trusts nothing that is remembered of a file.
        memories = {force: FileMemory.of(settings, anew=force) for force in (False, True)}
        self._hashers = {force: cache(memory.digest) for force, memory in memories.items()}
        self._read_shape_set = cache(read_shape_set)
        self._read_model = cache(
            lambda source, signature, force: read_model(source, memories[force], signature)
        )
        self._shapes: dict[str, _Shapes] = {}
        self._exporter = Exporter(settings, folder, tell)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The front end's process holds a model, and would otherwise last as long as this one."""
        self._exporter.close()

    def request_of(self, options: Mapping[str, Any]) -> Request:
        """The options may hold a live PyTorch model, which the request then knows by a name."""
        return Request.of(self._exporter.adopt(options) if is_live(options.get("model")) else options)

    def split(self, request: Request) -> list[Request]:
        """A request for each engine that the model needs."""
        if request.part or not self._exporter.is_in_parts(request):
            return [request]
        name = request.name and request.name[:190]
        return [request.model_copy(update={"part": p, "name": name and f"{name}-{p}"}) for p in PARTS]

    def read_model(self, request: Request) -> LocalModel:
        """A PyTorch model is exported first."""
        export = self._exporter.export(request)
        return self._read_model(export.path if export else request.model, request.signature, request.force)

    def prepare(self, request: Request, *, ignore_unknown_names: bool = False) -> Prepared:
        target = Target.parse(request.target) if request.target else self._default_target
        request.graph_options()
        request.builder_options(target)
        request.verify_options()
        model, export = self.read_model(request), self._exporter.export(request)
        _check_frozen_names(request, model.signature)
        for budget in map(Budget.parse, request.budget):
            budget.require_output(request.outputs or [tensor.name for tensor in model.signature.outputs])
        shapes = self._collect(request, model, export, ignore_unknown_names)
        preprocessor = self._exporter.preprocessor(request)
        return Prepared(
            request,
            model,
            target,
            export.source if export else request.model,
            shapes,
            self._exporter.origin(request),
            preprocessor.preprocessor_files if preprocessor else {},
            self._hashers[request.force],
        )

    @cached_property
    def _default_target(self) -> Target:
        if self._settings.target:
            return Target.parse(self._settings.target)
        native = (
            target for target in local_capabilities(self._settings).targets() if target.flavour == "trt"
        )
        return next(native, Target("rtx"))

    def _collect(
        self, request: Request, model: LocalModel, export: Export | None, ignore_unknown: bool
    ) -> _Shapes:
        options: dict[str, Any] = {name: getattr(request, name) for name in _SHAPE_OPTIONS}
        graph = request.graph_options()
        options["has_budget"] = graph.has_budget
        samples = [id(sample) if hasattr(sample, "keys") else sample for sample in request.samples]
        given = options | {"samples": samples}
        given |= {"preprocessor": request.preprocessor, "column": request.column}
        key = repr((model.path, model.chosen, given, request.shape_set, sorted(request.freeze.items())))
        if key not in self._shapes:
            raw = with_raw_samples(request, model.signature, self._exporter)
            stored = self._read_shape_set(request.shape_set) if request.shape_set else ()
            try:
                collected = collect_shapes(
                    model.signature,
                    observations=(*stored, *raw.traffic),
                    frozen=tuple(request.freeze),
                    ignore_unknown=ignore_unknown,
                    **options | raw.options,
                )
            except InputError as error:
                if not self._exporter.preprocessor(request):
                    error.hint += preprocessor_hint(request, model.signature)
                raise
            with on_os_error(f"cannot write the samples to {self._folder}", "make room, or set TMPDIR"):
                kept = collected.write_kept(Path(tempfile.mkdtemp(dir=self._folder))) if samples else []
            if export and not kept and (shapes := made_up_shapes(collected)):
                kept = self._exporter.made_up(export, shapes, request)
            digests = {path: hash_file(path) for path in kept}
            checked = {path: digests[path] for path in kept[: len(kept) - collected.spare]}
            answers, notes = self._exporter.answers(export, checked, request) if export else ((), ())
            collected = replace(collected, warnings=raw.warnings + collected.warnings)
            self._shapes[key] = _Shapes(collected, digests, answers, notes)
        found = self._shapes[key]
        graph.require_samples(len(set(found.samples.values())) if found.collected.kept else 0)
        return found


def _check_frozen_names(request: Request, signature: Signature) -> None:
    inputs = [tensor.name for tensor in signature.inputs + signature.overridable]
    for name in request.freeze:
        if name not in inputs:
            raise InputError(
                f"--freeze names {name}, which is not an input of the model",
                f"{did_you_mean(name, inputs)}its inputs are {', '.join(inputs)}",
            )
