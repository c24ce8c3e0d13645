"""What two manifests say that differs."""

from collections.abc import Callable, Mapping

from farm.records.difference import Change
from farm.records.manifest import Manifest
from farm.records.padding import describe_padding
from farm.records.profile import describe

_LABELS = {"version": "TensorRT", "workspace_bytes": "workspace"}
_DIGITS = 12

Facts = Mapping[str, str]


def changes(read: Callable[[Manifest], Facts], before: Manifest, after: Manifest) -> tuple[Change, ...]:
    old, new = read(before), read(after)
    return tuple(
        Change(name=name, before=old.get(name), after=new.get(name))
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    )


def options(manifest: Manifest) -> Facts:
    """All that went into the build."""
    facts = {"model": f"SHA-256 {manifest.model_sha256[:_DIGITS]}", "target": manifest.target}
    for record in (manifest.toolchain, manifest.graph, manifest.builder):
        shown = ((name, _shown(value)) for name, value in record if value not in (None, (), {}))
        facts |= {_LABELS.get(name, name.replace("_", " ")): text for name, text in shown}
    for role, tensors in (("input", manifest.inputs), ("output", manifest.outputs)):
        facts |= {f"{role} {t.name}": f"{t.dtype} {t.describe_shape()}" for t in tensors}
    facts |= {f"profile {n}": describe(own, manifest.inputs) for n, own in enumerate(manifest.profiles)}
    if manifest.padding:
        facts["padding"] = "; ".join(describe_padding(manifest.padding))
    if manifest.partition:
        facts["bundle"] = ", ".join(part.name for part in manifest.partition.parts)
    return facts


def repairs(manifest: Manifest) -> Facts:
    counts: dict[str, int] = {}
    for repair in manifest.repairs:
        counts[repair.name] = counts.get(repair.name, 0) + repair.count
    return {name: "once" if count == 1 else f"{count:,} times" for name, count in counts.items()}


def checks(manifest: Manifest) -> Facts:
    """Against the engine's own model."""
    found = manifest.verification
    facts = {"check": f"{found.outcome} ({found.level})" if found.cases else found.outcome}
    if errors := [output.error for output in found.outputs if output.error is not None]:
        facts["worst error"] = f"{max(errors):.2g}"
    for own in manifest.accuracy.measurements if manifest.accuracy else ():
        facts[f"{own.measure} of {own.output}"] = f"{own.value:.4g}"
    return facts


def engine_bytes(manifest: Manifest) -> int:
    """A bundle counts its engines, and the parts that onnxruntime runs."""
    parts = manifest.partition.parts if manifest.partition else ()
    outside = tuple(f"{part.name}/" for part in parts if not part.is_engine)
    return sum(a.bytes for a in manifest.artifacts if a.kind == "engine" or a.name.startswith(outside))


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={own}" for name, own in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, tuple) else str(value)
