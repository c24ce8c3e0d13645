"""Jobs' engines as models in a Triton repository. Either all are written or none."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from farm.client.backend import Backend
from farm.client.fetching import file_name, require_engine
from farm.errors import InputError, listed
from farm.export.batching import gap_in_profiles
from farm.export.profile_choice import lost_profiles
from farm.export.triton_config import choose_batch_size, interface_of, render_config
from farm.export.triton_folder import ModelFolder
from farm.host import locks
from farm.records.base import Record
from farm.records.reports import JobReport
from farm.records.spec import Blob
from farm.records.targets import Target


class ExportedModel(Record):
    name: str
    folder: str
    version: int
    is_new: bool  # False where the latest version held these engines already
    plans: dict[str, str]  # each file's job
    max_batch_size: int
    no_batching_reason: str | None
    warnings: tuple[str, ...]


def export_models(
    backend: Backend,
    job_ids: Sequence[str],
    repository: Path,
    *,
    name: str | None = None,
    batching: bool | None = None,
    force: bool = False,
) -> list[ExportedModel]:
    groups = _by_folder(backend.reports(job_ids), name)
    models = [_Model(backend, folder, reports, batching) for folder, reports in groups.items()]
    try:
        repository.mkdir(parents=True, exist_ok=True)
        with locks.lock(repository.resolve()), ExitStack() as staging:
            folders = {model: ModelFolder(repository / model.name) for model in models}
            for model in () if force else models:
                folders[model].check_config(model.config)
            staged = {
                model: staging.enter_context(folder.staged(backend, model.files))
                for model, folder in folders.items()
                if not folder.latest_holds({plan: model.files[plan] for plan in model.plans})
            }
            return [model.publish(folder, staged.get(model)) for model, folder in folders.items()]
    except OSError as error:
        raise InputError(
            f"cannot write to {error.filename or repository}: {error.strerror}",
            "give -o a folder that you can write to, with room for the engines",
        ) from None


class _Model:
    """The jobs that become one model, each for its own kind of GPU."""

    def __init__(self, backend: Backend, name: str, reports: list[JobReport], batching: bool | None) -> None:
        for report in reports:
            _require_one_engine(report)
        self.name = name
        self.reports = list({(r.target, _artifact(r, "engine").sha256): r for r in reports}.values())
        self._specs = {r.id: backend.asked(r.id).spec for r in self.reports}
        self.plans: dict[str, JobReport] = {}
        self.files: dict[str, Blob] = {}
        by_capability: dict[int, str] = {}
        for report in self.reports:
            capability = self._place_of(report)
            suffix = f".sm{capability}" if capability else ""
            plan = f"model{suffix}.plan"
            if rival := self.plans.get(plan):
                raise InputError(
                    f"jobs {_pair(rival, report)} would both be {name}'s plan for the same GPUs",
                    "export one of them, or each on its own under another --name",
                )
            self.plans[plan] = report
            self.files[plan] = _artifact(report, "engine")
            self.files[f"manifest{suffix}.json"] = _artifact(report, "manifest")
            if capability:
                by_capability[capability] = plan

        first, *others = self.reports
        size, self._no_batching_reason = choose_batch_size(first, batching)
        self._interface = interface_of(first, size)
        for other in others:
            theirs = interface_of(other, choose_batch_size(other, batching)[0])
            if difference := self._interface.difference(theirs):
                raise InputError(
                    f"jobs {_pair(first, other)} cannot share {name}'s config: they differ in {difference}",
                    "build them with the same flags, or export each under its own --name",
                )
        self.config = render_config(name, self._interface, by_capability)

    def publish(self, folder: ModelFolder, staged: Path | None) -> ExportedModel:
        warnings = list(dict.fromkeys(self._warnings()))
        if dropped := sorted(folder.latest_plans() - set(self.plans)):
            warnings.append(
                f"version {folder.latest} has {' and '.join(dropped)}, and the new one does not; "
                "to keep serving those GPUs, name the jobs for all of them in one export"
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
        )

    def _place_of(self, report: JobReport) -> int | None:
        """The compute capability that an engine is filed under. None is model.plan, for all the rest."""
        is_portable = [
            r for r in self.reports if self._specs[r.id].builder.hardware_compatibility == "ampere-plus"
        ] == [report]
        return None if len(self.reports) == 1 or is_portable else Target.parse(report.target).capability

    def _warnings(self) -> Iterator[str]:
        toolchains = [report.toolchain for report in self.reports if report.toolchain]
        if rtx := [plan for plan, r in self.plans.items() if Target.parse(r.target).flavour == "rtx"]:
            yield (
                f"{' and '.join(rtx)} came from TensorRT-RTX. Triton's backend loads TensorRT plans, and is "
                "not known to load these; for Triton, submit with a trt target, as in --target trt:sm90"
            )
        if len(versions := sorted({t.version for t in toolchains if t.flavour == "trt"})) > 1:
            yield f"the plans come from TensorRT {' and '.join(versions)}, and a server has one version"
        if len(hosts := sorted({t.architecture for t in toolchains if t.flavour == "trt"})) > 1:
            yield f"the plans were built on {' and '.join(hosts)}, and a server loads only those of its own"
        if any(toolchain.plugins for toolchain in toolchains):
            # The backend opens these libraries and calls nothing in them: see its src/tensorrt.cc.
            yield (
                "it was built with plugins: start Triton with --backend-config=tensorrt,plugins=LIBRARY for "
                "those that use REGISTER_TENSORRT_PLUGIN. One that has only getCreators loads only from "
                "inside the plan, where --version-compatible puts it"
            )
        if any(spec.builder.version_compatible for spec in self._specs.values()):
            yield "to load it, start Triton with --backend-config=tensorrt,version-compatible=true"
        for report in self.reports:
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


def _require_one_engine(report: JobReport) -> None:
    require_engine(report)
    if report.partition:
        raise InputError(
            f"job {report.id} is a bundle of engines and onnxruntime parts, and Triton loads one plan",
            "run it with farm.Engine, or submit without --fallback and cut the graph with --outputs",
            code="not-servable",
        )
    if not report.specialize:
        raise InputError(
            f"the engine of job {report.id} is right only without specialized kernels, "
            "and Triton cannot turn them off",
            "run it with farm.Engine, or submit it with exact profiles (--shapes) or for a trt target",
            code="not-servable",
        )


def _artifact(report: JobReport, kind: str) -> Blob:
    return next(artifact for artifact in report.artifacts if artifact.kind == kind)


def _pair(first: JobReport, second: JobReport) -> str:
    return f"{first.id} ({first.target}) and {second.id} ({second.target})"
