"""What the requested shapes and the samples show of a model's tensors."""

from collections.abc import Iterator, Sequence
from itertools import islice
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
    values = [value for value in values if value.graph is context.model.graph]
    profiles = [*context.task.spec.shapes.profiles, *_extreme_observations(context)]
    is_static = not any(tensor.is_dynamic for tensor in context.signature.inputs)
    if not values or not (profiles or is_static or context.task.samples):
        return {}
    conversion = Conversion(signature=context.signature)
    if context.edits:
        context.save(context.scratch / "observed.onnx")
        conversion = conversion.model_copy(update={"reference_file": f"{context.scratch.name}/observed.onnx"})
    path, names = conversion.reference_path(context.task), [value.name or "" for value in values]
    try:
        reference = Reference(path, also=names, edited=_leading_to(path, names) if alone else None)
    except OnnxRuntimeError:
        return {}
    cases = [case for case in make_cases(context.task, conversion, profiles) if not case.too_costly]
    seen: dict[ir.Value, list[Array]] = {}
    for case in islice(sorted(cases, key=lambda case: not case.generated), _MOST_RUNS):
        try:
            results = reference.run(case.feed, timeout=_SECONDS_A_RUN)
        except OnnxRuntimeError:
            continue
        for value in values:
            seen.setdefault(value, []).append(results[value.name or ""])
    return seen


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
        {name: Bounds(kind="shape", min=shape, opt=shape, max=shape) for name, shape in seen.shapes.items()}
        | {
            name: Bounds(kind="values", min=held, opt=held, max=held)
            for name, held in seen.values.items()
            if len(seen.shapes[name]) < 2
        }
        for seen in extremes.values()
    ]
