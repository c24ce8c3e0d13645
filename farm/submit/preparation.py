"""From a request to a build spec, with every check that needs no worker."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from farm.errors import InputError, did_you_mean, on_os_error
from farm.host.digests import FileMemory, hash_file
from farm.host.machine import local_capabilities
from farm.models.source import LocalModel, default_name, read_model
from farm.records.request import Request
from farm.records.shape_request import Observation
from farm.records.signature import Signature
from farm.records.spec import Blob, BuildSpec, StoredModel
from farm.records.targets import Target
from farm.settings import Settings
from farm.shapes.collect import Collected, collect_shapes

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


_Shapes = tuple[Collected, dict[Path, Blob]]


@dataclass(frozen=True)
class Prepared:
    """A request that passed its checks. The model is not hashed until `spec` is asked for."""

    request: Request
    model: LocalModel
    target: Target
    _shapes: Collected
    _samples: dict[Path, Blob]  # those kept for verification
    _hash: Callable[[Path], Blob]

    @property
    def name(self) -> str:
        return self.request.name or default_name(self.request.model)[:200]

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
        return BuildSpec(
            model=StoredModel(entry=entry, files=files, frontend=model.frontend, signature=model.chosen),
            signature=self._shapes.signature,
            target=str(self.target),
            shapes=self._shapes.request,
            samples=tuple(self._samples.values()),
            graph=self.request.graph_options(),
            builder=self.request.builder_options(self.target),
            verify=self.request.verify_options(),
        )

    @property
    def uploads(self) -> dict[Path, Blob]:
        return {path: self.spec.model.files[name] for name, path in self._files.items()} | self._samples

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
        self, settings: Settings, folder: Path, read_shape_set: Callable[[str], Sequence[Observation]]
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

    def prepare(self, request: Request, *, ignore_unknown_names: bool = False) -> Prepared:
        target = Target.parse(request.target) if request.target else self._default_target
        request.graph_options()
        request.builder_options(target)
        request.verify_options()
        model = self._read_model(request.model, request.signature, request.force)
        _check_frozen_names(request, model.signature)
        shapes, samples = self._collect(request, model, ignore_unknown_names)
        return Prepared(request, model, target, shapes, samples, self._hashers[request.force])

    @cached_property
    def _default_target(self) -> Target:
        if self._settings.target:
            return Target.parse(self._settings.target)
        native = (
            target for target in local_capabilities(self._settings).targets() if target.flavour == "trt"
        )
        return next(native, Target("rtx"))

    def _collect(self, request: Request, model: LocalModel, ignore_unknown: bool) -> _Shapes:
        options: dict[str, Any] = {name: getattr(request, name) for name in _SHAPE_OPTIONS}
        samples = [id(sample) if hasattr(sample, "keys") else sample for sample in request.samples]
        given = options | {"samples": samples}
        key = repr((request.model, model.chosen, given, request.shape_set, sorted(request.freeze)))
        if key not in self._shapes:
            collected = collect_shapes(
                model.signature,
                observations=self._read_shape_set(request.shape_set) if request.shape_set else (),
                frozen=tuple(request.freeze),
                ignore_unknown=ignore_unknown,
                **options,
            )
            with on_os_error(f"cannot write the samples to {self._folder}", "make room, or set TMPDIR"):
                kept = collected.write_kept(Path(tempfile.mkdtemp(dir=self._folder))) if samples else []
            self._shapes[key] = collected, {path: hash_file(path) for path in kept}
        return self._shapes[key]


def _check_frozen_names(request: Request, signature: Signature) -> None:
    inputs = [tensor.name for tensor in signature.inputs + signature.overridable]
    for name in request.freeze:
        if name not in inputs:
            raise InputError(
                f"--freeze names {name}, which is not an input of the model",
                f"{did_you_mean(name, inputs)}its inputs are {', '.join(inputs)}",
            )
