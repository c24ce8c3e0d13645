"""From a request to profiles. Pure: what is known of the model comes in as arguments."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from farm.errors import InputError, ModelError
from farm.records.profile import CORNERS, Bounds, Profile, first_fit, format_sizes, profile_flags
from farm.records.shape_request import ENOUGH_TRAFFIC, Observation, ShapeRequest
from farm.records.signature import TensorSpec
from farm.shapes.auto import plan_auto, plan_within_bounds
from farm.shapes.dimensions import (
    dynamic_axes,
    has_static_sizes,
    needs_shape,
    rank_error,
    static_shape,
    value_count,
)
from farm.shapes.space import Box, Point, ShapeCheck, Space, highest, lowest
from farm.shapes.strategies import TF_TRT, check_profile_count
from farm.shapes.suggestions import missing_shapes_error


@dataclass(frozen=True)
class Plan:
    profiles: tuple[Profile, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Demand:
    """A request as points and boxes."""

    space: Space
    traffic: dict[Point, int]
    given: list[Box]  # the user's own profiles
    warnings: list[str]

    @cached_property
    def points(self) -> list[Point]:
        return [*self.traffic, *(corner for box in self.given for corner in box)]

    @cached_property
    def small_point(self) -> Point:
        """One that the model runs. A size of 1 would broadcast, and so hide what must be equal."""
        top = highest(self.points)
        ranked = sorted(self.points, key=self.space.volume)
        grown = (
            tuple(min(max(n, 2), m) if n else n for n, m in zip(p, top, strict=True)) for p in ranked[:1]
        )
        return next(filter(self.space.runs, chain(grown, ranked)), ranked[0])


def read_demand(
    inputs: Sequence[TensorSpec],
    request: ShapeRequest,
    shape_tensors: frozenset[str],
    check: ShapeCheck | None,
) -> Demand | None:
    """None for a static model."""
    _refuse_values_of_other_inputs(inputs, request.profiles, shape_tensors)
    planned = [tensor for tensor in inputs if tensor.name in shape_tensors or needs_shape(tensor)]
    if not planned:
        return None
    space = Space(
        ((tensor, _width(tensor, request, shape_tensors)) for tensor in planned), shape_tensors, check
    )
    warnings: list[str] = []
    traffic = _traffic(space, request.observations, warnings)
    given = [_given_box(space, profile, list(traffic)) for profile in request.profiles]
    return Demand(space, traffic, given, warnings)


def plan(
    inputs: Sequence[TensorSpec],
    request: ShapeRequest,
    shape_tensors: frozenset[str] = frozenset(),
    check: ShapeCheck | None = None,
) -> Plan:
    """Without `check`, every shape counts as one that the model can run."""
    warnings = _static_mismatches(inputs, request.observations)
    if (demand := read_demand(inputs, request, shape_tensors, check)) is None:
        return Plan(warnings=tuple(warnings))
    space, traffic, boxes = demand.space, demand.traffic, demand.given
    warnings += demand.warnings
    if boxes:
        _check_given(space, boxes)
        warnings += _samples_outside(space, boxes, traffic)
        if request.are_bounds:
            boxes = plan_within_bounds(space, boxes, traffic, request.max_profiles)
        elif sum(traffic.values()) >= ENOUGH_TRAFFIC and any(box.min != box.max for box in boxes):
            warnings.append(
                "the profiles are as the flags give them; with --strategy auto the flags give only the "
                "bounds, and the traffic's busiest shapes get exact profiles"
            )
    elif not traffic:
        raise _no_values_error(space, {})
    elif request.strategy == "auto":
        boxes, more = plan_auto(space, traffic, request.max_profiles, request.headroom)
        warnings += more
    else:
        check_profile_count(request.strategy, len(traffic))
        boxes = TF_TRT[request.strategy](space, list(traffic))
        warnings += _check_strategy(space, boxes, request.strategy)
    return Plan(tuple(map(space.profile, boxes)), tuple(warnings))


def _width(tensor: TensorSpec, request: ShapeRequest, shape_tensors: frozenset[str]) -> int:
    """How many numbers a profile has for this input."""
    name = tensor.name
    given = (profile[name].min for profile in request.profiles if name in profile)
    if name in shape_tensors:
        values = next((seen.values[name] for seen in request.observations if name in seen.values), None)
        values = next(given, values)
        return value_count(tensor) or len(values or (0,))
    sizes = next(
        given, next((seen.shapes[name] for seen in request.observations if name in seen.shapes), None)
    )
    if sizes is None:
        raise missing_shapes_error({name: dynamic_axes(tensor)}, [tensor])
    return len(sizes if tensor.shape is None else tensor.shape)


def _traffic(space: Space, observations: Sequence[Observation], warnings: list[str]) -> dict[Point, int]:
    """Requests by point, in the order first seen, with the model's static sizes put in."""
    traffic: dict[Point, int] = {}
    incomplete: dict[str, int] = {}
    for seen in observations:
        point: list[int] = []
        for slot in space.slots:
            sizes = (seen.values if slot.kind == "values" else seen.shapes).get(slot.tensor.name)
            if sizes is None:
                incomplete[slot.tensor.name] = incomplete.get(slot.tensor.name, 0) + seen.count
                break
            if len(sizes) != slot.stop - slot.start:
                raise rank_error(slot.tensor, sizes, "a sample")
            point += sizes
        else:
            for axis, size in space.static.items():
                point[axis] = size
            key = tuple(point)
            traffic[key] = traffic.get(key, 0) + seen.count
    if traffic:
        warnings += [
            f"{count:,} of the requests have no values for the shape tensor {name}, and were left out"
            for name, count in incomplete.items()
        ]
    return traffic


def _given_box(space: Space, profile: Profile, points: list[Point]) -> Box:
    """A profile that the user gave. The values of a shape tensor that it leaves out come from the samples."""
    seen = space.profile(Box(lowest(points), points[0], highest(points))) if points else {}
    bounds: list[Bounds] = []
    for slot in space.slots:
        given = profile.get(slot.tensor.name)
        found = given if given and given.kind == slot.kind else seen.get(slot.tensor.name)
        if found is None:
            raise _no_values_error(space, profile)
        if len(found.min) != slot.stop - slot.start:
            raise rank_error(slot.tensor, found.min, "a profile")
        bounds.append(found)
    box = Box(*(tuple(size for part in bounds for size in getattr(part, corner)) for corner in CORNERS))
    for axis, size in space.static.items():
        if not box.min[axis] == box.max[axis] == size:
            raise ModelError(
                f"the model only runs with {space.label(axis)} = {size}, "
                f"and the profile asks for {box.min[axis]} to {box.max[axis]}",
                f"give that dimension as {size}",
                code="bad-profile",
            )
    return box


def _check_given(space: Space, boxes: Sequence[Box]) -> None:
    for index, box in enumerate(boxes):
        for corner in ("max", "min", "opt"):
            if fault := space.fault(getattr(box, corner)):
                which = f"the {corner} of profile {index}" if len(boxes) > 1 else f"the profile's {corner}"
                raise ModelError(
                    f"the model cannot run {which} ({space.describe(getattr(box, corner))}): {fault}",
                    _fix_hint(space, box, corner),
                    code="bad-profile",
                )


def _fix_hint(space: Space, box: Box, corner: str) -> str:
    """The nearest size that runs, where one dimension alone is at fault."""
    bad: Point = getattr(box, corner)
    good = next((point for point in (box.opt, box.min, box.max) if space.runs(point)), None)
    labels = [space.label(axis) for axis in range(len(bad))]
    for label in dict.fromkeys(labels) if good else ():
        first = labels.index(label)

        def at(size: int, label: str = label) -> Point:
            return tuple(size if other == label else old for other, old in zip(labels, bad, strict=True))

        runs, fails = (good or bad)[first], bad[first]
        if space.runs(at(runs)):
            while abs(runs - fails) > 1:
                middle = (runs + fails) // 2
                runs, fails = (middle, fails) if space.runs(at(middle)) else (runs, middle)
            return f"{label} is at fault: it cannot be {bad[first]} there, and it can be {runs}"
    return f"give a {corner} that the model can run, or pass real inputs with --samples"


def _check_strategy(space: Space, boxes: Sequence[Box], strategy: str) -> list[str]:
    """TF-TRT's profiles are kept as they are. Their max is their opt, without which nothing builds."""
    for index, box in enumerate(boxes):
        if fault := space.fault(box.max):
            raise ModelError(
                f"--strategy {strategy} gives profile {index} a max that the model cannot run "
                f"({space.describe(box.max)}): {fault}",
                "use --strategy auto, which splits such a range"
                if box.min != box.max
                else "leave that sample out",
                code="bad-profile",
            )
    return [
        f"--strategy {strategy} gives profile {index} a min that the model cannot run "
        f"({space.describe(box.min)}): {fault}. --strategy auto avoids that"
        for index, box in enumerate(boxes)
        if (fault := space.fault(box.min))
    ]


def _samples_outside(space: Space, boxes: Sequence[Box], traffic: dict[Point, int]) -> list[str]:
    profiles = list(map(space.profile, boxes))
    outside = [point for point in traffic if first_fit(profiles, *space.inputs(point)) is None]
    if not outside:
        return []
    return [
        f"{sum(traffic[point] for point in outside):,} of {sum(traffic.values()):,} samples fit none of the "
        f"profiles given, such as {space.describe(outside[0])}"
    ]


def _static_mismatches(inputs: Sequence[TensorSpec], observations: Sequence[Observation]) -> list[str]:
    warnings = []
    for tensor in inputs:
        shapes = dict.fromkeys(seen.shapes.get(tensor.name) for seen in observations)
        if other := next((shape for shape in shapes if not has_static_sizes(tensor, shape)), None):
            warnings.append(
                f"a sample has {tensor.name} {format_sizes(other)}, and the model fixes it as "
                f"{tensor.describe_shape()}: the model's sizes are used"
            )
    return warnings


def _refuse_values_of_other_inputs(
    inputs: Sequence[TensorSpec], profiles: Sequence[Profile], shape_tensors: frozenset[str]
) -> None:
    for tensor in inputs:
        for bounds in (profile.get(tensor.name) for profile in profiles if tensor.name not in shape_tensors):
            if bounds and bounds.kind == "values" and not bounds.min == bounds.max == static_shape(tensor):
                raise InputError(
                    f"{tensor.name} has the fixed shape {tensor.describe_shape()} and is not a shape tensor, "
                    f"so {format_sizes(bounds.max)} is neither its shape nor a bound on its values",
                    f"leave {tensor.name} out of the shape flags",
                )


def _no_values_error(space: Space, given: Profile) -> InputError:
    """The hint repeats the rest of the profile, since a second --min-shapes would start another."""
    lacking = [slot for slot in space.slots if slot.kind == "values" and slot.tensor.name not in given]
    example = dict(given)
    for slot in lacking:
        low, opt, high = ((value,) * (slot.stop - slot.start) for value in (1, 8, 64))
        example[slot.tensor.name] = Bounds(kind="values", min=low, opt=opt, max=high)
    return InputError(
        f"the values of {', '.join(slot.tensor.name for slot in lacking)} decide shapes in the model, "
        "and none were given",
        f"{'replace the shape flags with' if given else 'add'} {shlex.join(profile_flags([example]))}, "
        "putting in the values that you need, or pass real inputs with --samples",
        code="no-shapes",
    )
