"""The `farm submit` line that asks for a build again."""

import shlex
from collections.abc import Sequence

from farm.records.manifest import Manifest
from farm.records.profile import profile_flags
from farm.records.reports import JobReport
from farm.records.results import BuildResult
from farm.records.spec import BuilderOptions, BuildSpec, GraphOptions, Origin, StoredModel, VerifyOptions

_PLANNING_FLAGS = {"--strategy", "--max-profiles", "--headroom", "--pad"}


def submit_line(manifest: Manifest, target: str | None = None) -> str:
    """The line that builds a fetched engine again, for another target if one is given."""
    options = model_flags(manifest.model, manifest.origin) + option_flags(manifest.graph, manifest.builder)
    return join_line(manifest.source, target or manifest.target, [*_shape_flags(manifest), *options])


def repeat_line(report: JobReport, spec: BuildSpec, shape_flags: Sequence[str]) -> str:
    """The line that repeats a job. Samples that were passed in memory give way to their profiles."""
    if not set(shape_flags[::2]) - _PLANNING_FLAGS:
        shape_flags = _shape_flags(report)
    options = model_flags(spec.model, spec.origin) + option_flags(spec.graph, spec.builder, spec.verify)
    return join_line(report.source, report.target, [*shape_flags, *options, "--name", report.name])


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
