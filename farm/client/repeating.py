"""An order from what the farm has stored of a job: the same again, or with more traffic to cover."""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.client.backend import Backend
from farm.errors import InputError
from farm.records.orders import Asked, Order
from farm.records.profile import Profile, counted_by_value
from farm.records.reports import JobReport
from farm.records.request import Request
from farm.records.shape_request import Observation, ShapeRequest, set_names, sets_in

_OF_THE_JOB = ("name", "priority", "timeout", "force")
_OF_THE_TRAFFIC = ("shape_set", "samples", "strategy", "max_profiles", "headroom")


def repeat_order(backend: Backend, job_id: str, options: Mapping[str, Any]) -> tuple[Order, list[str]]:
    """The order, and warnings about the traffic that was added."""
    given = {name: value for name, value in options.items() if value is not None}
    [report], asked = backend.reports([job_id]), backend.asked(job_id)
    if not asked.is_whole:
        raise InputError(
            f"job {job_id} has options that this release lacks", "upgrade the client", code="version"
        )
    own = {"name": report.name, "priority": report.priority, "timeout": asked.timeout}
    for option in given.keys() - {*_OF_THE_JOB, *_OF_THE_TRAFFIC}:
        raise InputError(
            f"a repeat has the job's own {option.replace('_', ' ')}",
            "it can change only --name, --priority, --timeout and --force, and add traffic with --shape-set "
            "and --samples, which --strategy, --max-profiles and --headroom plan; otherwise submit the model",
        )
    request = Request.of(own | given | {"model": report.source})
    spec, warnings = asked.spec.model_copy(update={"verify": asked.verify or asked.spec.verify}), list[str]()
    if is_replanned := bool(given.keys() & {*_OF_THE_TRAFFIC}):
        spec = spec.model_copy(update={"shapes": _with_traffic(backend, report, asked, request, warnings)})
    order = Order(
        key=secrets.token_hex(16),
        name=request.name or report.name,
        source=report.source,
        spec=spec,
        shape_flags=(*asked.shape_flags, *request.shape_flags()),
        folder=None if is_replanned else asked.folder,
        left_out=asked.left_out,
        priority=request.priority,
        timeout=request.timeout,
        force=request.force,
    )
    return order, warnings


def _with_traffic(
    backend: Backend, report: JobReport, asked: Asked, request: Request, warnings: list[str]
) -> ShapeRequest:
    from farm.shapes.collect import collect_shapes, read_traffic

    spec, old, read = asked.spec, asked.spec.shapes, backend.shape_sets.read
    signature, frozen = spec.signature, spec.graph.freeze
    sets = set_names(request.shape_set) if request.shape_set else []
    # A set that the job was planned from has since grown, and holds that traffic already.
    shared = [name for name in sets if name in sets_in(asked.shape_flags)]
    again = read_traffic(signature, (), read(",".join(shared)), frozen)[0] if shared else ()
    new, found = read_traffic(signature, request.samples, read(",".join(sets)) if sets else (), frozen)
    warnings += found
    traffic = [*_less(old.observations, again), *new]
    if old.profiles:
        return _with_more_profiles(report, asked, request, traffic, warnings)
    tuning = old.model_dump(include={"strategy", "max_profiles", "headroom"}, exclude_defaults=True)
    if request.strategy and request.strategy.lower() != old.strategy:
        tuning = {}
    tuning |= request.model_dump(include={"strategy", "max_profiles", "headroom"}, exclude_none=True)
    collected = collect_shapes(signature, observations=traffic, frozen=frozen, pad=old.pad, **tuning)
    warnings += collected.warnings
    return collected.request


def _with_more_profiles(
    report: JobReport, asked: Asked, request: Request, traffic: Sequence[Observation], warnings: list[str]
) -> ShapeRequest:
    """Profiles that were given outright stay as they are, and more are planned for what they miss."""
    from farm.shapes.collect import collect_shapes
    from farm.shapes.coverage import measure_coverage
    from farm.shapes.planner import plan

    spec, old = asked.spec, asked.spec.shapes
    collected = collect_shapes(spec.signature, observations=traffic, frozen=spec.graph.freeze)
    warnings += collected.warnings
    seen = collected.request.observations
    misses = measure_coverage(report.profiles or old.profiles, seen, top=len(seen)).misses
    more: Sequence[Profile] = ()
    if misses:
        tuning = request.model_dump(include={"strategy", "max_profiles", "headroom"}, exclude_none=True)
        wanted = collect_shapes(
            spec.signature, observations=misses, **tuning or {"strategy": "range"}
        ).request
        more = plan(spec.signature.inputs, wanted, counted_by_value(report.profiles)).profiles
    return old.model_copy(update={"profiles": (*old.profiles, *more), "observations": seen})


def _less(traffic: Iterable[Observation], taken: Iterable[Observation]) -> list[Observation]:
    def key(seen: Observation) -> object:
        return frozenset(seen.shapes.items()), frozenset(seen.values.items())

    counts = Counter({key(seen): seen.count for seen in taken})
    left = (seen.model_copy(update={"count": seen.count - counts[key(seen)]}) for seen in traffic)
    return [seen for seen in left if seen.count > 0]
