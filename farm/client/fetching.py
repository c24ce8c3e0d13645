"""Copy a job's files out of the store."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

from farm.client.backend import Backend
from farm.errors import InputError, JobFailedError, on_os_error
from farm.host.digests import FileMemory
from farm.records.manifest import (
    CONVERTED_FILE,
    HEALED_FOLDER,
    IMPORTED_FILE,
    MANIFEST_FILE,
    Manifest,
    parsed_files,
)
from farm.records.reports import JobReport
from farm.records.results import Artifact
from farm.records.spec import Blob
from farm.store.partial_files import drop_abandoned, replacing

_ON_REQUEST = ("onnx", "reproducer")  # kinds of artifact


def fetch_files(
    backend: Backend,
    report: JobReport,
    folder: Path,
    *,
    onnx: bool = False,
    allow_mismatch: bool = False,
    reproducer: bool = False,
) -> list[str]:
    """Write the files that the folder does not have already, and return the names of all.

    With `reproducer` the engine, which is a wrong one, comes only if that is asked for too.
    """
    files = _reproducer_files(report) if reproducer else {}
    if onnx or allow_mismatch or not reproducer:
        require_engine(report, allow_mismatch=allow_mismatch)
        files = _engine_files(backend, report, onnx=onnx) | files
    memory = FileMemory.of(backend.settings)
    paths = {_inside(folder, name): blob for name, blob in files.items()}
    hint = f"the engine is safe in the store: `farm fetch {report.id} -o DIR` writes it to another folder"
    with on_os_error(f"cannot write to {folder}", hint):
        lacking = {path: blob for path, blob in paths.items() if not memory.holds(path, blob)}
        outdated = _outdated(backend, report, folder, memory) if folder / MANIFEST_FILE in lacking else []
        _spare_own_files(report, folder, lacking)
        for parent in {path.parent for path in paths}:
            drop_abandoned(parent)
        with ExitStack() as written:  # no file is replaced until all have arrived whole
            for path, blob in lacking.items():
                backend.copy_out(blob, written.enter_context(replacing(path)), path.name)
        for path, blob in lacking.items():
            memory.note_written(path, blob)
        for path in outdated:
            path.unlink(missing_ok=True)
            if path.parent != folder and not any(path.parent.iterdir()):
                path.parent.rmdir()
    return list(files)


def _engine_files(backend: Backend, report: JobReport, *, onnx: bool) -> dict[str, Blob]:
    left_out = ("reproducer",) if onnx else _ON_REQUEST
    files: dict[str, Blob] = {a.name: a for a in without_first_graph(report) if a.kind not in left_out}
    if onnx and report.partition and IMPORTED_FILE not in files:
        raise InputError(
            f"job {report.id} gave a bundle, which has no single converted model",
            "drop --onnx: each of the bundle's parts comes with its own ONNX file",
        )
    if onnx and not report.partition:
        model = backend.asked(report.id).spec.model
        files = parsed_files(model, report.artifacts) | files
    return files


def without_first_graph(report: JobReport) -> list[Artifact]:
    """The job's files. A healed graph takes the name of the first, whose engine was wrong."""
    prefix = f"{HEALED_FOLDER}/"
    if not any(artifact.name.startswith(prefix) for artifact in report.artifacts):
        return list(report.artifacts)
    kept = (artifact for artifact in report.artifacts if not artifact.name.startswith(CONVERTED_FILE))
    return [artifact.model_copy(update={"name": artifact.name.removeprefix(prefix)}) for artifact in kept]


def _reproducer_files(report: JobReport) -> dict[str, Blob]:
    if files := {artifact.name: artifact for artifact in report.artifacts if artifact.kind == "reproducer"}:
        return dict(files)
    if not report.is_done:
        require_engine(report)
    why = "it was healed" if report.cures else "no mismatch was found"
    if report.verification.outcome == "mismatch":
        why = "its fault could not be narrowed down to a part of the graph"
    hint = "submit it with --no-heal to keep one" if report.cures else f"see `farm status {report.id}`"
    raise JobFailedError(f"job {report.id} has no reproducer: {why}", hint, code="no-reproducer")


def _spare_own_files(report: JobReport, folder: Path, lacking: Collection[Path]) -> None:
    """A tokenizer's files have common names, such as config.json. Only an earlier fetch's are replaced."""
    fetched = {artifact.name for artifact in _earlier_files(folder)}
    for artifact in report.artifacts:
        path = folder / artifact.name
        if (
            artifact.kind == "preprocessor"
            and artifact.name not in fetched
            and path in lacking
            and path.exists()
        ):
            raise InputError(
                f"{path} is not the farm's, and the model's {artifact.name} would replace it",
                f"move it, or use another folder: farm fetch {report.id} -o DIR",
            )


def _earlier_files(folder: Path) -> Sequence[Artifact]:
    try:
        return Manifest.read(folder / MANIFEST_FILE).artifacts
    except InputError:
        return ()


def _outdated(backend: Backend, report: JobReport, folder: Path, memory: FileMemory) -> list[Path]:
    """An earlier job's engine files that this one will not replace, unless the user has changed them."""
    # Beside weights, a tokenizer's files are the model's own.
    kept = (*_ON_REQUEST, "preprocessor") if any(folder.glob("*.safetensors")) else _ON_REQUEST
    try:
        left = {_inside(folder, a.name): a for a in _earlier_files(folder) if a.kind not in kept}
    except JobFailedError:
        return []
    for artifact in report.artifacts:
        left.pop(folder / artifact.name, None)
    # A bundle's part may be the very model that this job was given.
    spec = backend.asked(report.id).spec
    sources = {blob.sha256 for blob in spec.model.files.values()}
    return [path for path, blob in left.items() if blob.sha256 not in sources and memory.holds(path, blob)]


def fetch_samples(backend: Backend, report: JobReport, folder: Path) -> list[Path]:
    """The samples that the job was verified on."""
    spec = backend.asked(report.id).spec
    checked = spec.samples[: len(spec.samples) - spec.spare_samples]
    return [fetch_file(backend, blob, folder / f"{number}.npz") for number, blob in enumerate(checked)]


def fetch_file(backend: Backend, blob: Blob, path: Path) -> Path:
    with on_os_error(f"cannot write {path}", "make room, or set TMPDIR"), replacing(path) as partial:
        backend.copy_out(blob, partial, path.name)
    return path


def require_engine(report: JobReport, *, allow_mismatch: bool = False) -> None:
    job = f"job {report.id}"
    if not report.is_done:
        raise JobFailedError(f"{job} is still {report.state}", f"wait for it: farm wait {report.id}")
    if report.state == "cancelled":
        raise JobFailedError(
            f"{job} was cancelled, so it has no engine", f"run it again: farm retry {report.id}"
        )
    if report.error is None:
        return
    if not any(artifact.kind == "engine" for artifact in report.artifacts):
        raise JobFailedError(
            f"{job} failed: {report.error.message}", report.error.hint, code=report.error.code
        )
    if not allow_mismatch:
        raise JobFailedError(
            f"the engine of {job} failed its check: {report.error.message}",
            f"to study it all the same: farm fetch {report.id} --allow-mismatch -o DIR",
            code=report.error.code,
        )


def folders_for(reports: Sequence[JobReport], parent: Path) -> dict[str, Path]:
    """A subfolder for each job: its name, with its target and then its id where names repeat."""
    names = {report.id: file_name(report.name) for report in reports}
    for detail in ("target", "id"):
        uses = Counter(name.lower() for name in names.values())
        for report in reports:
            if uses[names[report.id].lower()] > 1:
                names[report.id] += f"-{file_name(getattr(report, detail))}"
    return {job_id: parent / name for job_id, name in names.items()}


def file_name(text: str) -> str:
    """A name that is one harmless component of a path."""
    return re.sub(r"[^\w.-]+", "-", text)[:50].strip(".-") or "model"


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise JobFailedError(
            f"the job lists a file outside its folder: {name!r}", "submit it again with --force"
        )
    return folder / name
