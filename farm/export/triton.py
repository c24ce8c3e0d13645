"""Jobs' engines as models in a Triton repository. Either all are written or none."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from farm.client.backend import Backend
from farm.client.fetching import file_name, require_engine
from farm.errors import InputError, JobFailedError, listed
from farm.export.backend_choice import choose_backend
from farm.export.batching import gap_in_profiles
from farm.export.profile_choice import lost_profiles
from farm.export.triton_config import (
    TritonBackend,
    choose_batch_size,
    interface_of,
    render_config,
    render_python_config,
)
from farm.export.triton_folder import ModelFolder
from farm.host import locks
from farm.records.base import Record
from farm.records.reports import JobReport
from farm.records.results import Artifact
from farm.records.targets import FLAVOUR_NAMES, Target

_LOADED_KINDS = ("engine", "manifest", "part", "runtime-cache")  # the artifacts that `Engine` reads


class ExportedModel(Record):
    name: str
    folder: str
    version: int
    is_new: bool  # False where the latest version held these engines already
    plans: dict[str, str]  # each file's job
    max_batch_size: int
    no_batching_reason: str | None
    warnings: tuple[str, ...]
    backend: TritonBackend = "tensorrt"
    backend_reason: str | None = None  # why it is Python, if that was not asked for


def export_models(
    backend: Backend,
    job_ids: Sequence[str],
    repository: Path,
    *,
    name: str | None = None,
    batching: bool | None = None,
    force: bool = False,
    triton_backend: TritonBackend | None = None,
) -> list[ExportedModel]:
    groups = _by_folder(backend.reports(job_ids), name)
    try:
        models = [
            _Model(backend, repository / folder, reports, batching, triton_backend)
            for folder, reports in groups.items()
        ]
        repository.mkdir(parents=True, exist_ok=True)
        with locks.lock(repository.resolve()), ExitStack() as staging:
            folders = {model: ModelFolder(repository / model.name) for model in models}
            for model in () if force else models:
                folders[model].check_config(model.config)
            staged = {
                model: staging.enter_context(folder.staged(backend, model.files, model.backend))
                for model, folder in folders.items()
                if not folder.latest_holds(model.files, model.backend)
            }
            return [model.publish(folder, staged.get(model)) for model, folder in folders.items()]
    except OSError as error:
        raise InputError(
            f"cannot write to {error.filename or repository}: {error.strerror}",
            "give -o a folder that you can write to, with room for the engines",
        ) from None


class _Model:
    """The jobs that become one model, each for its own kind of GPU."""

    def __init__(
        self,
        backend: Backend,
        path: Path,
        reports: list[JobReport],
        batching: bool | None,
        wanted: TritonBackend | None,
    ) -> None:
        for report in reports:
            require_engine(report)
        self.name = name = path.name
        self.reports = list({(r.target, _engines(r)): r for r in reports}.values())
        self.backend, self._backend_reason = choose_backend(
            self.reports, wanted, ModelFolder(path).latest_backend
        )
        self._specs = {r.id: backend.asked(r.id).spec for r in self.reports}
        self.files: dict[str, Artifact] = {}
        self.plans: dict[str, JobReport] = {}
        self._places: dict[int | None, JobReport] = {}
        for report in self.reports:
            capability = self._place_of(report)
            if rival := self._places.get(capability):
                raise InputError(
                    f"jobs {_pair(rival, report)} would both be {name}'s plan for the same GPUs",
                    "export one of them, or each on its own under another --name",
                )
            self._places[capability] = report
            files = _files_for(report, self.backend, capability)
            self.files |= files
            self.plans |= {file: report for file, artifact in files.items() if artifact.kind == "engine"}

        first, *others = self.reports
        size, self._no_batching_reason = choose_batch_size(first, batching, self.backend)
        self._interface = interface_of(first, size, self.backend)
        for other in others:
            theirs = interface_of(other, choose_batch_size(other, batching, self.backend)[0], self.backend)
            if difference := self._interface.difference(theirs):
                raise InputError(
                    f"jobs {_pair(first, other)} cannot share {name}'s config: they differ in {difference}",
                    "build them with the same flags, or export each under its own --name",
                )
        if self.backend == "python":
            self.config = render_python_config(name, self._interface)
        else:
            by_capability = {found: plan for plan in self.plans if (found := _capability_of(plan))}
            self.config = render_config(name, self._interface, by_capability)

    def publish(self, folder: ModelFolder, staged: Path | None) -> ExportedModel:
        warnings = list(dict.fromkeys(self._warnings()))
        if dropped := sorted(p for p in folder.latest_plans() if _capability_of(p) not in self._places):
            warnings.append(
                f"version {folder.latest} has {' and '.join(dropped)}, and the new one does not; "
                "to keep serving those GPUs, name the jobs for all of them in one export"
            )
        if folder.latest_backend not in (None, self.backend):
            warnings.append(
                f"version {folder.latest} is for the {folder.latest_backend} backend, and does not load "
                f"under the new config, which is for {self.backend}"
            )
        if copy := folder.write_config(self.config):
            warnings.append(f"the config was replaced; carry your edits over from {copy}")
        if staged:
            folder.add_version(staged)
        return ExportedModel(
            name=self.name,
            folder=str(folder.path),
            version=folder.latest,
            is_new=staged is not None,
            plans={plan: report.id for plan, report in self.plans.items()},
            max_batch_size=self._interface.max_batch_size,
            no_batching_reason=self._no_batching_reason,
            warnings=tuple(warnings),
            backend=self.backend,
            backend_reason=self._backend_reason,
        )

    def _place_of(self, report: JobReport) -> int | None:
        """The compute capability that an engine is filed under. None is model.plan, for all the rest."""
        is_portable = [
            r for r in self.reports if self._specs[r.id].builder.hardware_compatibility == "ampere-plus"
        ] == [report]
        return None if len(self.reports) == 1 or is_portable else Target.parse(report.target).capability

    def _warnings(self) -> Iterator[str]:
        toolchains = [report.toolchain for report in self.reports if report.toolchain]
        for flavour, title in FLAVOUR_NAMES.items():
            if len(versions := sorted({t.version for t in toolchains if t.flavour == flavour})) > 1:
                yield f"the plans come from {title} {' and '.join(versions)}, and a server has one version"
        if len(hosts := sorted({t.architecture for t in toolchains if t.flavour == "trt"})) > 1:
            yield f"the plans were built on {' and '.join(hosts)}, and a server loads only those of its own"
        has_plugins = any(toolchain.plugins for toolchain in toolchains)
        yield from (
            self._python_warnings(has_plugins)
            if self.backend == "python"
            else self._plan_warnings(has_plugins)
        )

    def _python_warnings(self, has_plugins: bool) -> Iterator[str]:
        toolchains = (report.toolchain for report in self.reports if report.toolchain)
        needs = dict.fromkeys(f"{FLAVOUR_NAMES[t.flavour]} {t.version}" for t in toolchains)
        needs |= dict.fromkeys("onnxruntime" for report in self.reports if report.partition)
        yield f"Triton's Python needs {listed(['trt-farm', *needs])}"
        if has_plugins:
            yield "it was built with plugins: start Triton with their libraries in FARM_PLUGINS"
        for report in self.reports:
            for role, tensors in (("input", report.inputs), ("output", report.outputs)):
                for tensor in tensors:
                    if tensor.shape == ():
                        yield f"for clients, {role} {tensor.name} has the shape [1], as Triton has no scalars"
                    if tensor.dtype == "string":
                        yield "its strings need a Triton that supports NumPy 2, which 2.51 does not"

    def _plan_warnings(self, has_plugins: bool) -> Iterator[str]:
        if rtx := [plan for plan, r in self.plans.items() if Target.parse(r.target).flavour == "rtx"]:
            yield (
                f"{' and '.join(rtx)} came from TensorRT-RTX. Triton's backend loads TensorRT plans, and is "
                "not known to load these; export with --backend python, or submit with a trt target, as in "
                "--target trt:sm90"
            )
        if has_plugins:
            # The backend opens these libraries and calls nothing in them: see its src/tensorrt.cc.
            yield (
                "it was built with plugins: start Triton with --backend-config=tensorrt,plugins=LIBRARY for "
                "those that use REGISTER_TENSORRT_PLUGIN. One that has only getCreators loads only from "
                "inside the plan, where --version-compatible puts it"
            )
        if any(spec.builder.version_compatible for spec in self._specs.values()):
            yield "to load it, start Triton with --backend-config=tensorrt,version-compatible=true"
        for report in self.reports:
            if report.padding:
                yield "Triton's own backend does not pad, so requests run in a range; add --backend python"
            if self._interface.max_batch_size and (gap := gap_in_profiles(report.profiles)):
                yield f"requests that Triton joins can fail: {gap}"
            if lost := dict(lost_profiles(report.profiles, is_batched=self._interface.max_batch_size > 0)):
                pairs = listed(f"{taken} for {exact}" for exact, taken in lost.items())
                yield (
                    f"Triton takes a range in place of an exact profile (profile {pairs}); to keep that "
                    "speed, build those shapes alone with --shapes, and export them under another --name"
                )
            for binding in report.bindings:
                renamed = (
                    "" if binding.engine_name == binding.name else f" and is named {binding.engine_name}"
                )
                yield f"for clients, {binding.role} {binding.name} is {binding.engine_dtype}{renamed}"


def _by_folder(reports: Sequence[JobReport], name: str | None) -> dict[str, list[JobReport]]:
    if name is not None and name != file_name(name):
        raise InputError(
            f"{name!r} cannot name a model's folder",
            f"use up to 50 letters, digits and . _ -, as in --name {file_name(name)}",
        )
    groups: dict[str, list[JobReport]] = {}
    for report in reports:
        group = groups.setdefault(name or file_name(report.name), [])
        if group and name is None and group[0].name != report.name:
            raise InputError(
                f"{group[0].name} and {report.name} would share the folder {file_name(report.name)}",
                "export each on its own, under another --name",
            )
        group.append(report)
    return groups


def _files_for(report: JobReport, backend: TritonBackend, capability: int | None) -> dict[str, Artifact]:
    """A job's files, by their paths in a version. For Python they make a folder as `farm fetch` writes it."""
    if backend == "python":
        served = [artifact for artifact in report.artifacts if artifact.kind in _LOADED_KINDS]
        if stray := next((a.name for a in served if a.name.startswith("/") or ".." in a.name), None):
            raise JobFailedError(
                f"job {report.id} lists a file outside its folder: {stray!r}", "submit it again with --force"
            )
        return {f"sm{capability}/{a.name}" if capability else a.name: a for a in served}
    suffix = f".sm{capability}" if capability else ""
    return {
        f"model{suffix}.plan": _artifact(report, "engine"),
        f"manifest{suffix}.json": _artifact(report, "manifest"),
    }


def _capability_of(plan: str) -> int | None:
    found = re.match(r"(?:model\.)?sm(\d+)", plan)
    return int(found[1]) if found else None


def _engines(report: JobReport) -> tuple[str, ...]:
    return tuple(artifact.sha256 for artifact in report.artifacts if artifact.kind == "engine")


def _artifact(report: JobReport, kind: str) -> Artifact:
    return next(artifact for artifact in report.artifacts if artifact.kind == kind)


def _pair(first: JobReport, second: JobReport) -> str:
    return f"{first.id} ({first.target}) and {second.id} ({second.target})"
