"""What a submit would do with a request, and what has changed since its model was last built."""

from farm.client.lookup import Lookup
from farm.db import cache
from farm.db.database import Database
from farm.records.base import Record
from farm.records.orders import DryRun, Order
from farm.records.results import Toolchain
from farm.records.spec import BuildSpec


def predict(database: Database, lookup: Lookup, order: Order) -> DryRun:
    name, spec = order.name, order.spec
    if lookup.cached_build(spec, force=order.force):
        return DryRun(name=name, target=spec.target, action="cached")
    if order.force:
        reasons = ["--force"]
    elif last := cache.last_build_named(database, name, spec.target):
        reasons = _spec_changes(last[0], spec) + _toolchain_changes(
            last[1].toolchain, lookup.toolchains_for(spec)
        )
        if not reasons and spec.verify.mode == "require" and not last[1].verification.meets_require:
            reasons = ["its last check does not meet --verify require, so it is checked again"]
    else:
        reasons = ["not built before"]
    reasons = reasons or ["its last engine was damaged, or failed a later check"]
    return DryRun(name=name, target=spec.target, action="build", reasons=tuple(reasons))


def _spec_changes(old: BuildSpec, new: BuildSpec) -> list[str]:
    files = old.model.files.keys() | new.model.files.keys()
    changed = sorted(name for name in files if old.model.files.get(name) != new.model.files.get(name))
    changes = ["the model changed" if name == new.model.entry else f"{name} changed" for name in changed]
    if old.model.signature != new.model.signature:
        changes.append(f"signature: {_shown(old.model.signature)} -> {_shown(new.model.signature)}")
    if old.target != new.target:
        changes.append(f"target: {old.target} -> {new.target}")
    changes += [
        f"the {part} changed" for part in ("shapes", "samples") if getattr(old, part) != getattr(new, part)
    ]
    for part in ("graph", "builder", "verify"):
        changes += _field_changes(getattr(old, part), getattr(new, part))
    return changes


def _toolchain_changes(old: Toolchain | None, current: list[Toolchain]) -> list[str]:
    return _field_changes(old, current[0]) if old and current and old not in current else []


def _field_changes(old: Record, new: Record) -> list[str]:
    labels = {"version": "TensorRT", "mode": "verify", "workspace_bytes": "workspace"}
    before, after = old.to_json(), new.to_json()
    return [
        f"{labels.get(field, field.replace('_', ' '))}: {_shown(before[field])} -> {_shown(value)}"
        for field, value in after.items()
        if before[field] != value
    ]


def _shown(value: object) -> object:
    return "default" if value is None else value
