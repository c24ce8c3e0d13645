"""Widen ranges for shapes that were not seen, as far as the model can run them."""

import math
from collections.abc import Sequence
from fractions import Fraction

from farm.shapes.corners import Group
from farm.shapes.space import Point, Space, moved, tied_axes


def widen(space: Space, groups: Sequence[Group], points: Sequence[Point], headroom: float) -> list[str]:
    """Multiply each max, and divide each min, by 1 + headroom. Returns a warning for each limit met.

    An axis that never varied within a range, as a decoder's single token, stays as it is unless none did.
    """
    factor = 1 + Fraction(str(headroom))
    tied = tied_axes(space, points)
    # Sizes that were all multiples of 32 probably have to be.
    columns = map(set, zip(*points, strict=True))
    steps = [math.gcd(*column) if len(column) > 1 else 1 for column in columns]
    limits: dict[str, int] = {}
    for group in groups:
        low, high = group.min, group.max
        varied = [axes for axes in tied if low[axes[0]] < high[axes[0]]] or tied
        for axes in varied:
            axis, step = axes[0], steps[axes[0]]
            if low[axis] > 1:
                low = moved(low, axes, min(low[axis], max(low[axis] // factor // step * step, step)))
            if high[axis] > 0:
                high = moved(high, axes, math.ceil(high[axis] * factor / step) * step)
        group.min = _towards(space, group.min, low, varied, steps)
        group.max = _towards(space, group.max, high, varied, steps)
        for axis, (size, wanted) in enumerate(zip(group.max, high, strict=True)):
            if size < wanted:
                limits[space.label(axis)] = max(size, limits.get(space.label(axis), size))
    return [
        f"--headroom stops at {label} = {size}: the model cannot run the wider shapes that were tried"
        for label, size in limits.items()
    ]


def _towards(
    space: Space, corner: Point, target: Point, tied: Sequence[Sequence[int]], steps: Sequence[int]
) -> Point:
    """The target if the model runs it, or else the furthest point found on the way there."""
    if space.runs(target):
        return target
    start = corner
    for axes in tied:
        corner = furthest(space, corner, axes, target[axes[0]], steps[axes[0]])
    # Lengths that must add up, as a KV cache's do, can only move in pairs.
    stuck = [axes for axes in tied if corner[axes[0]] == start[axes[0]] != target[axes[0]]]
    for index, first in enumerate(stuck):
        for second in stuck[index + 1 :]:
            shift = max(target[first[0]] - corner[first[0]], target[second[0]] - corner[second[0]])
            both = moved(moved(corner, first, corner[first[0]] + shift), second, corner[second[0]] + shift)
            if shift and space.runs(both):
                corner = both
    return corner


def furthest(space: Space, corner: Point, axes: Sequence[int], target: int, step: int) -> Point:
    """The corner, with these axes moved as near to `target` as the model runs."""
    start = corner[axes[0]]
    step = step if target > start else -step
    good, bad = 0, (target - start) // step + 1
    if space.runs(moved(corner, axes, target)):
        return moved(corner, axes, target)
    while bad - good > 1:
        middle = (good + bad) // 2
        if space.runs(moved(corner, axes, start + middle * step)):
            good = middle
        else:
            bad = middle
    return moved(corner, axes, start + good * step)
