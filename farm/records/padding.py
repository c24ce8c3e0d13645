"""Padding: how a request grows to fit an exact profile, and how its outputs are cut back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farm.records.base import Record
from farm.records.profile import Profile, Sizes, first_fit, is_exact

Shape = tuple[int, ...]


class Fill(Record):
    """What is added to one input."""

    axes: tuple[int, ...]  # those that are the dimension
    value: int | float | None = 0  # None repeats the first row


class Cut(Record):
    """An output's axis keeps `(size * times + plus) // over` positions, for a request of that size."""

    axis: int
    times: int = 1
    plus: int = 0
    over: int = 1

    def length(self, size: int) -> int:
        return (size * self.times + self.plus) // self.over


class PaddedDimension(Record):
    sizes: tuple[int, ...]  # that it has in the exact profiles, in rising order
    inputs: dict[str, Fill] = {}
    outputs: dict[str, tuple[Cut, ...]] = {}  # the others are kept whole


Padding = Mapping[str, PaddedDimension]  # by the name that `--dim` knows it by


class Step(NamedTuple):
    """One dimension of one request."""

    dimension: PaddedDimension
    size: int
    padded: int


class Padded(NamedTuple):
    """How one request is run."""

    profile: int
    shapes: dict[str, Shape]  # of the inputs, once they are padded
    steps: tuple[Step, ...]  # only the dimensions that grow

    def fills(self, name: str) -> list[tuple[int, int, float | None]]:
        """For an input: each axis that grows, its own size, and the value after that."""
        grown = ((step, step.dimension.inputs.get(name)) for step in self.steps)
        return [(axis, step.size, fill.value) for step, fill in grown if fill for axis in fill.axes]

    def kept(self, name: str, shape: Shape) -> Shape:
        """The shape that an output is cut back to."""
        sizes = list(shape)
        for step in self.steps:
            for cut in step.dimension.outputs.get(name, ()):
                sizes[cut.axis] = min(cut.length(step.size), sizes[cut.axis])  # a model may truncate
        return tuple(sizes)


class Router:
    """Sends a request to the first exact profile that holds it once it is padded.

    Only a request that fits some profile as it is gets padded, since the proof went no further.
    """

    def __init__(self, profiles: Sequence[Profile], padding: Padding) -> None:
        self._profiles = profiles
        self._dimensions = [
            (dimension, [(name, axis) for name, fill in dimension.inputs.items() for axis in fill.axes])
            for dimension in padding.values()
            if dimension.inputs
        ]
        self._exact = [
            (index, [profile[name].max[axis] for _, [(name, axis), *_] in self._dimensions], profile)
            for index, profile in enumerate(profiles)
            if is_exact(profile) and self._dimensions
        ]

    def route(self, shapes: Mapping[str, Shape], values: Sizes) -> Padded | None:
        """None where the request is to run as it is, in the first profile that fits."""
        if not self._exact or (own := first_fit(self._profiles, shapes, values)) is None:
            return None
        if is_exact(self._profiles[own]):
            return Padded(own, dict(shapes), ())
        found = [{shapes[name][axis] for name, axis in places} for _, places in self._dimensions]
        if any(len(equal) > 1 or 0 in equal for equal in found):
            return None
        sizes = [equal.pop() for equal in found]
        for index, targets, profile in self._exact:
            if all(map(int.__le__, sizes, targets)):
                steps = zip((dimension for dimension, _ in self._dimensions), sizes, targets, strict=True)
                padded = grow(shapes, [Step(*step) for step in steps], index)
                if first_fit([profile], padded.shapes, values) == 0:
                    return padded
        return None


def grow(shapes: Mapping[str, Shape], steps: Sequence[Step], profile: int = 0) -> Padded:
    grown, steps = dict(shapes), tuple(step for step in steps if step.size < step.padded)
    for step in steps:
        for name, fill in step.dimension.inputs.items():
            grown[name] = tuple(step.padded if n in fill.axes else size for n, size in enumerate(grown[name]))
    return Padded(profile, grown, steps)


def describe_padding(padding: Padding) -> list[str]:
    """A line for each dimension, such as `sequence to 16, 32, 64, with ids 0, mask 0`."""
    lines = []
    for name, dimension in padding.items():
        by_value: dict[str, list[str]] = {}
        for tensor, fill in dimension.inputs.items():
            value = "its first row" if fill.value is None else f"{fill.value:g}"
            by_value.setdefault(value, []).append(tensor)
        fills = "; ".join(
            f"{', '.join(names) if len(names) <= 4 else f'{len(names)} inputs'} with {value}"
            for value, names in by_value.items()
        )
        lines.append(f"{name} to {', '.join(map(str, dimension.sizes))} ({fills})")
    return lines
