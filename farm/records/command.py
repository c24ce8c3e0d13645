"""The `farm submit` line that asks for a build again."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath

from farm.records.manifest import Manifest
from farm.records.orders import Asked
from farm.records.profile import profile_flags
from farm.records.reports import JobReport
from farm.records.request import DEFAULT_PRIORITY, DEFAULT_TIMEOUT_SECONDS
from farm.records.results import BuildResult
from farm.records.spec import BuilderOptions, GraphOptions, Origin, StoredModel, VerifyOptions

_PLANNING_FLAGS = {"--strategy", "--max-profiles", "--headroom", "--pad"}


def submit_line(manifest: Manifest, target: str | None = None) -> str:
    """The line that builds a fetched engine again, for another target if one is given."""
    options = model_flags(manifest.model, manifest.origin) + option_flags(manifest.graph, manifest.builder)
    return join_line(manifest.source, target or manifest.target, [*_shape_flags(manifest), *options])


def repeat_line(report: JobReport, asked: Asked, shape_flags: Sequence[str] | None = None) -> str:
    """The line that repeats a job, from any folder. Where its own flags could not, it names the job."""
    if shape_flags is None:
        if asked.folder is None:
            return stored_line(report, asked)
        flags = asked.shape_flags
        shape_flags = [
            _from_folder(asked.folder, word) if before == "--samples" else word
            for before, word in zip(("", *flags), flags, strict=False)
        ]
    elif not set(shape_flags[::2]) - _PLANNING_FLAGS:
        shape_flags = _shape_flags(report)
    spec = asked.spec
    options = model_flags(spec.model, spec.origin) + option_flags(
        spec.graph, spec.builder, asked.verify or spec.verify
    )
    source = _from_folder(asked.folder, report.source)
    return join_line(source, report.target, [*shape_flags, *options, *_job_flags(report, asked)])


def stored_line(report: JobReport, asked: Asked) -> str:
    """The line that repeats a job from what the farm has stored, and so on any machine."""
    return shlex.join(["farm", "submit", "--repeat", report.id, *_job_flags(report, asked)])


def _job_flags(report: JobReport, asked: Asked) -> list[str]:
    flags = ["--priority", str(report.priority)] if report.priority != DEFAULT_PRIORITY else []
    flags += ["--timeout", f"{asked.timeout:.15g}"] if asked.timeout != DEFAULT_TIMEOUT_SECONDS else []
    return [*flags, "--name", report.name]


def _from_folder(folder: str | None, path: str) -> str:
    return path if folder is None or path.startswith("~") or "://" in path else str(PurePath(folder, path))


def _shape_flags(result: BuildResult) -> list[str]:
    return profile_flags(result.profiles) + [word for name in result.padding for word in ("--pad", name)]


def join_line(source: str, target: str, flags: Sequence[str]) -> str:
    model = f"./{source}" if source.startswith("-") else source
    return shlex.join(["farm", "submit", model, "--target", target, *flags])


def model_flags(model: StoredModel, origin: Origin | None = None) -> list[str]:
    chosen = {"signature": model.signature}
    if origin:
        chosen |= origin.model_dump(include={"task", "part", "preprocessor"})
        chosen["column"] = ",".join(origin.columns)
    return [word for name, value in chosen.items() if value for word in (f"--{name}", value)]


def option_flags(
    graph: GraphOptions, builder: BuilderOptions, verify: VerifyOptions | None = None
) -> list[str]:
    chosen = graph.model_dump(exclude_defaults=True) | builder.model_dump(exclude_defaults=True)
    chosen |= verify.model_dump(exclude_defaults=True) if verify else {}
    flags: list[str] = []
    for field, value in chosen.items():
        name = {"mode": "verify", "workspace_bytes": "workspace"}.get(field, field).replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
            continue
        if isinstance(value, dict):
            value = tuple(f"{key}={text}" for key, text in value.items())
        for item in value if isinstance(value, tuple) else (value,):
            flags += [f"--{name}", str(item)]
    return flags
