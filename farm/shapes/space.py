"""Requests as points, and profiles as boxes, so that a strategy need not know of inputs and axes."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from farm.records.profile import CORNERS, Bounds, Profile, Sizes, describe_inputs
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import name_of

_MOST_INPUTS_SPELT_OUT = 4  # a KV cache has dozens, and only three or four dimensions

# The sizes of every planned input, end to end.
Point = tuple[int, ...]


class Box(NamedTuple):
    min: Point
    opt: Point
    max: Point

    def holds(self, point: Point) -> bool:
        return all(map(operator.le, self.min, point)) and all(map(operator.le, point, self.max))


class Trial(NamedTuple):
    """What would happen if the model were given some shapes."""

    fault: str | None  # the node and dimension that cannot work, if any
    activation_bytes: int = 0  # an estimate, good for comparing two shapes


ShapeCheck = Callable[[Sizes, Sizes], Trial]  # takes shapes and values


@dataclass(frozen=True)
class Slot:
    """Where one input lies in a point."""

    tensor: TensorSpec
    kind: Literal["shape", "values"]
    start: int
    stop: int


class Space:
    def __init__(
        self,
        widths: Iterable[tuple[TensorSpec, int]],
        shape_tensors: frozenset[str],
        check: ShapeCheck | None,
    ) -> None:
        self.slots: list[Slot] = []
        for tensor, width in widths:
            start = self.slots[-1].stop if self.slots else 0
            kind: Literal["shape", "values"] = "values" if tensor.name in shape_tensors else "shape"
            self.slots.append(Slot(tensor, kind, start, start + width))
        dimensions = [
            size
            for slot in self.slots
            for size in (slot.kind == "shape" and slot.tensor.shape) or [None] * (slot.stop - slot.start)
        ]
        self.static = {axis: size for axis, size in enumerate(dimensions) if isinstance(size, int)}
        self.names = [name_of(size) for size in dimensions]
        self.value_axes = {
            axis for slot in self.slots if slot.kind == "values" for axis in range(slot.start, slot.stop)
        }
        self._check = check
        self._trials: dict[Point, Trial] = {}

    def profile(self, box: Box) -> Profile:
        return {
            slot.tensor.name: Bounds(
                kind=slot.kind,
                min=box.min[slot.start : slot.stop],
                opt=box.opt[slot.start : slot.stop],
                max=box.max[slot.start : slot.stop],
            )
            for slot in self.slots
        }

    def box(self, profile: Profile) -> Box:
        parts = [profile[slot.tensor.name] for slot in self.slots]
        return Box(*(tuple(size for part in parts for size in getattr(part, corner)) for corner in CORNERS))

    def inputs(self, point: Point) -> tuple[dict[str, Point], dict[str, Point]]:
        """A point's shapes and values."""
        shapes: dict[str, Point] = {}
        values: dict[str, Point] = {}
        for slot in self.slots:
            (values if slot.kind == "values" else shapes)[slot.tensor.name] = point[slot.start : slot.stop]
        return shapes, values

    def describe(self, point: Point) -> str:
        if len(self.slots) <= _MOST_INPUTS_SPELT_OUT:
            return describe_inputs(*self.inputs(point))
        sizes = (f"{self.label(axis)} {size}" for axis, size in enumerate(point) if axis not in self.static)
        return ", ".join(dict.fromkeys(sizes))

    def label(self, axis: int) -> str:
        """An axis as `--dim` names it."""
        slot = next(slot for slot in self.slots if axis < slot.stop)
        return self.names[axis] or f"{slot.tensor.name}.{axis - slot.start}"

    def fault(self, point: Point) -> str | None:
        return self._trial(point).fault

    def runs(self, *points: Point) -> bool:
        return all(self.fault(point) is None for point in points)

    def memory(self, point: Point) -> int:
        """In units that only compare within one space."""
        return max(self._trial(point).activation_bytes, self.volume(point))

    def volume(self, point: Point) -> int:
        """A stand-in for memory that costs no trial."""
        return sum(
            math.prod(point[slot.start : slot.stop])
            if slot.kind == "shape"
            else math.prod(max(value, 1) for value in point[slot.start : slot.stop])
            for slot in self.slots
        )

    def _trial(self, point: Point) -> Trial:
        if self._check is None:
            return Trial(None)
        if point not in self._trials:
            self._trials[point] = self._check(*self.inputs(point))
        return self._trials[point]


def lowest(points: Iterable[Point]) -> Point:
    return tuple(map(min, zip(*points, strict=True)))


def highest(points: Iterable[Point]) -> Point:
    return tuple(map(max, zip(*points, strict=True)))


def moved(point: Point, axes: Sequence[int], size: int) -> Point:
    return tuple(size if axis in axes else old for axis, old in enumerate(point))


def tied_axes(space: Space, points: Iterable[Point]) -> list[list[int]]:
    """The dynamic axes, in groups that must move together: those that were equal in every request."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for axis, column in enumerate(zip(*points, strict=True)):
        if axis not in space.static:
            groups.setdefault(column, []).append(axis)
    return list(groups.values())
