"""Optimization profiles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from farm.records.base import Record
from farm.records.signature import TensorSpec

CORNERS = ("min", "opt", "max")
_MOST_INPUTS_SPELT_OUT = 4


class Bounds(Record):
    """One input's range: of its shape or, for a shape tensor, of its values."""

    kind: Literal["shape", "values"]
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    @property
    def is_exact(self) -> bool:
        return self.min == self.max

    def contains(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True)
        )


# By input name. Only dynamic inputs and shape tensors are listed; a static model has no profile.
Profile = Mapping[str, Bounds]
Sizes = Mapping[str, Sequence[int]]  # by input name: shapes, or the values of shape tensors


def fits(profile: Profile, shapes: Sizes, values: Sizes) -> bool:
    for name, bounds in profile.items():
        sizes = (values if bounds.kind == "values" else shapes).get(name)
        if sizes is None or not bounds.contains(sizes):
            return False
    return True


def first_fit(profiles: Sequence[Profile], shapes: Sizes, values: Sizes) -> int | None:
    """TF-TRT's rule: the first profile that holds every shape and value. A static model runs as 0."""
    if not profiles:
        return 0
    return next((index for index, profile in enumerate(profiles) if fits(profile, shapes, values)), None)


def nearest(profiles: Sequence[Profile], shapes: Sizes, values: Sizes) -> int:
    """The profile that comes closest to holding the inputs, and of those the one with the nearest opt."""

    def distance(index: int) -> tuple[int, int, int]:
        unmatched = outside = from_opt = 0
        for name, bounds in profiles[index].items():
            sizes = (values if bounds.kind == "values" else shapes).get(name)
            if sizes is None or len(sizes) != len(bounds.min):
                unmatched += 1
                continue
            for size, low, opt, high in zip(sizes, bounds.min, bounds.opt, bounds.max, strict=True):
                outside += max(low - size, size - high, 0)
                from_opt += abs(size - opt)
        return unmatched, outside, from_opt

    return min(range(len(profiles)), key=distance, default=0)


def counted_by_value(profiles: Iterable[Profile]) -> frozenset[str]:
    """The inputs whose values, and not only whose shapes, the profiles bound."""
    return frozenset(name for p in profiles for name, bounds in p.items() if bounds.kind == "values")


def is_exact(profile: Profile) -> bool:
    return all(bounds.is_exact for bounds in profile.values())


def describe(profile: Profile, inputs: Sequence[TensorSpec] = ()) -> str:
    """One line, such as `ids [1..16, 1..256] (opt 4x128), size values [8, 8]`.

    A KV cache has dozens of inputs and only a few dimensions, so such a profile is given by dimension.
    """
    if len(profile) > _MOST_INPUTS_SPELT_OUT:
        return _by_dimension(profile, inputs)
    return _by_input(profile)


def _by_dimension(profile: Profile, inputs: Sequence[TensorSpec]) -> str:
    """As in `batch 1, past 0..256 (opt 128)`. Inputs whose axes have no names go by their common bounds."""
    shapes = {tensor.name: tensor.shape for tensor in inputs}
    named: dict[str, tuple[int, int, int]] = {}
    others: dict[Bounds, list[str]] = {}
    for name, bounds in profile.items():
        shape = shapes.get(name) if bounds.kind == "shape" else None
        axes = zip(shape or (), zip(bounds.min, bounds.opt, bounds.max, strict=True), strict=False)
        dynamic = [(size, span) for size, span in axes if not str(size).isdecimal()]
        if shape and all(isinstance(size, str) and named.get(size, span) == span for size, span in dynamic):
            named |= {str(size): span for size, span in dynamic}
        else:
            others.setdefault(bounds, []).append(name)
    parts = [
        f"{name} {low}" if low == high else f"{name} {low}..{high} (opt {opt})"
        for name, (low, opt, high) in named.items()
    ]
    for bounds, (first, *rest) in others.items():
        parts.append(_by_input({f"{first} and {len(rest)} more" if rest else first: bounds}))
    return ", ".join(parts)


def _by_input(profile: Profile) -> str:
    parts = []
    for name, bounds in profile.items():
        axes = zip(bounds.min, bounds.max, strict=True)
        ranges = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in axes)
        kind = " values" if bounds.kind == "values" else ""
        opt = "" if bounds.is_exact else f" (opt {format_sizes(bounds.opt)})"
        parts.append(f"{name}{kind} [{ranges}]{opt}")
    return ", ".join(parts) or "static"


def describe_inputs(shapes: Sizes, values: Sizes) -> str:
    """One request, such as `x 1x3x8x8, size = [8, 8]`."""
    parts = [f"{name} {format_sizes(shape)}" for name, shape in shapes.items() if name not in values]
    return ", ".join(parts + [f"{name} = {list(numbers)}" for name, numbers in values.items()])


def format_sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def format_corner(profile: Profile, corner: str) -> str:
    """A profile's "min", "opt" or "max" in trtexec's syntax."""
    return ",".join(
        f"{_quoted(name)}:{format_sizes(getattr(bounds, corner))}" for name, bounds in profile.items()
    )


def profile_flags(profiles: Sequence[Profile]) -> list[str]:
    """The arguments of `farm submit` that give these profiles again. Quote them with `shlex.join`."""
    if all(map(is_exact, profiles)):
        return [word for profile in profiles for word in ("--shapes", format_corner(profile, "opt"))]
    return [
        word
        for profile in profiles
        for corner in CORNERS
        for word in (f"--{corner}-shapes", format_corner(profile, corner))
    ]


def _quoted(name: str) -> str:
    return name if set(name).isdisjoint(":,[] ") else f"'{name}'"
