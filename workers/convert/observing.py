"""What the requested shapes and the samples show of a model's tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import onnx
import onnx_ir as ir

from farm.models.onnx_file import open_model
from farm.records.profile import Bounds, Profile
from farm.records.shape_request import Observation
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.cases.making import make_cases
from farm.workers.convert.context import Context
from farm.workers.graph.nodes import Array, remove_dead_code
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import Conversion

Shapes = dict[str, tuple[int, ...]]
_MOST_RUNS = 12
_SECONDS_A_RUN = 60


@dataclass(frozen=True)
class Run:
    label: str
    shapes: Shapes
    held: dict[ir.Value, Array]  # empty if it failed
    is_between: bool


def requested_shapes(context: Context) -> Iterator[Shapes]:
    """The inputs' shapes in every observation, and at the corners of every profile that was given."""
    request = context.task.spec.shapes
    yield from (observation.shapes for observation in request.observations)
    for profile in request.profiles:
        for corner in ("min", "opt", "max"):
            yield {
                name: getattr(bounds, corner) for name, bounds in profile.items() if bounds.kind == "shape"
            }


def fixed_sizes(context: Context) -> dict[tuple[str, int], int]:
    """The dynamic dimensions, by input and axis, that have one size in all that was requested."""
    seen: dict[tuple[str, int], set[int]] = {}
    for shapes in requested_shapes(context):
        for name, shape in shapes.items():
            for axis, size in enumerate(shape):
                seen.setdefault((name, axis), set()).add(size)
    return {
        (tensor.name, axis): min(seen[tensor.name, axis])
        for tensor in context.signature.inputs
        for axis, size in enumerate(tensor.shape or ())
        if not isinstance(size, int) and len(seen.get((tensor.name, axis), ())) == 1
    }


def observe(
    context: Context, values: Sequence[ir.Value], *, alone: bool = False
) -> dict[ir.Value, list[Array]]:
    """What tensors of the main graph hold at the extremes of the request. Empty where nothing can be run.

    `alone` runs only what leads to them, so that no case is lost to a later node that fails on it.
    """
    seen: dict[ir.Value, list[Array]] = {}
    for run in _runs(context, values, alone, between=[]):
        for value, array in run.held.items():
            seen.setdefault(value, []).append(array)
    return seen


def observed_runs(context: Context, values: Sequence[ir.Value], *, alone: bool = False) -> list[Run]:
    """As `observe`, but case by case, and at some sizes between the extremes too."""
    return list(_runs(context, values, alone, _between(context)))


def _runs(context: Context, values: Sequence[ir.Value], alone: bool, between: list[Profile]) -> Iterator[Run]:
    values = [value for value in values if value.graph is context.model.graph]
    profiles = [*context.task.spec.shapes.profiles, *_extreme_observations(context)]
    is_static = not any(tensor.is_dynamic for tensor in context.signature.inputs)
    if not values or not (profiles or is_static or context.task.samples):
        return
    conversion = Conversion(signature=context.signature)
    if context.edits:
        context.save(context.scratch / "observed.onnx")
        conversion = conversion.model_copy(update={"reference_file": f"{context.scratch.name}/observed.onnx"})
    path, names = conversion.reference_path(context.task), [value.name or "" for value in values]
    try:
        reference = Reference(path, also=names, edited=_leading_to(path, names) if alone else None)
    except OnnxRuntimeError:
        return
    cases = [case for case in make_cases(context.task, conversion, profiles + between) if not case.too_costly]
    inner = [case for case in cases if between and (case.profile or 0) >= len(profiles)]
    outer = sorted(cases[: len(cases) - len(inner)], key=lambda case: not case.generated)
    for index, case in enumerate([*inner[:_MOST_RUNS], *outer[:_MOST_RUNS]]):
        held = {}
        with suppress(OnnxRuntimeError):
            results = reference.run(case.feed, timeout=_SECONDS_A_RUN)
            held = {value: results[value.name or ""] for value in values}
        shapes = {name: array.shape for name, array in case.feed.items()}
        yield Run(case.label, shapes, held, is_between=index < len(inner[:_MOST_RUNS]))


def _leading_to(path: Path, names: Sequence[str]) -> onnx.ModelProto:
    model = ir.from_proto(open_model(path))
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [values[name] for name in dict.fromkeys(names)]
    remove_dead_code(model.graph)
    return ir.to_proto(model)


def _extreme_observations(context: Context) -> list[Profile]:
    """As exact profiles, the observations in which some dimension is at its least or greatest."""
    observations = context.task.spec.shapes.observations
    extremes: dict[int, Observation] = {}
    for tensor in context.signature.inputs:
        having = [
            seen for seen in observations if len(seen.shapes.get(tensor.name, ())) == len(tensor.shape or ())
        ]
        for axis in range(len(tensor.shape or ()) if having else 0):
            sizes = [seen.shapes[tensor.name][axis] for seen in having]
            extremes |= {id(seen): seen for seen in (having[sizes.index(f(sizes))] for f in (min, max))}
    return [
        _exactly(seen.shapes)
        | {
            name: Bounds(kind="values", min=held, opt=held, max=held)
            for name, held in seen.values.items()
            if len(seen.shapes[name]) < 2
        }
        for seen in extremes.values()
    ]


def _between(context: Context) -> list[Profile]:
    """People ask for round sizes, and what fails on an odd one, or on two that differ, lies between."""
    request = context.task.spec.shapes
    boxes = [
        [
            {n: getattr(own, end) for n, own in profile.items() if own.kind == "shape"}
            for end in ("min", "max")
        ]
        for profile in request.profiles
    ] or [[seen.shapes for seen in request.observations]]
    found: list[Shapes] = []
    for box in boxes:
        names = {
            t.name: [
                size if isinstance(size, str) else (t.name, axis) for axis, size in enumerate(t.shape or ())
            ]
            for t in context.signature.inputs
            if t.is_dynamic and box and all(len(seen.get(t.name, ())) == len(t.shape or ()) for seen in box)
        }
        sizes: dict[object, set[int]] = {}
        for seen, name in product(box, names):
            for dimension, size in zip(names[name], seen[name], strict=True):
                sizes.setdefault(dimension, set()).add(size)
        if not (varying := [dimension for dimension, own in sizes.items() if len(own) > 1]):
            continue
        second, third = ({d: min(min(own) + step, max(own)) for d, own in sizes.items()} for step in (1, 2))
        points = [second, third, {d: max(max(own) - 1, min(own)) for d, own in sizes.items()}]
        points += [third | {dimension: second[dimension]} for dimension in varying]
        found += [{name: tuple(point[d] for d in own) for name, own in names.items()} for point in points]
    return [_exactly(shapes) for index, shapes in enumerate(found) if shapes not in found[:index]]


def _exactly(shapes: Shapes) -> dict[str, Bounds]:
    return {name: Bounds(kind="shape", min=shape, opt=shape, max=shape) for name, shape in shapes.items()}
