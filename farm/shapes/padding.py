"""Profiles for requests that are padded: exact ones to pad to, and ranges that hold every shape as it is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from farm.errors import InputError
from farm.records.shape_request import ENOUGH_TRAFFIC, ShapeRequest
from farm.shapes.auto import covering_ranges, ranges_within_bounds
from farm.shapes.costs import Costs
from farm.shapes.headroom import furthest
from farm.shapes.planner import Demand
from farm.shapes.space import Box, Point, Space, highest, lowest, moved
from farm.shapes.steps import Axes, choose_steps

_MADE_UP_REQUESTS = 256


def find_dimensions(demand: Demand) -> dict[str, list[int]]:
    """The dynamic axes, by name. Those that are always equal, and that the model needs equal, are one."""
    space, points = demand.space, demand.points
    found: dict[str, list[int]] = {}
    for axis in range(len(space.names)):
        if axis not in space.static and axis not in space.value_axes:
            found.setdefault(space.label(axis), []).append(axis)
    base = demand.small_point
    for first, second in combinations(list(found), 2):
        if first in found and second in found:
            one, other = found[first], found[second]
            if all(point[one[0]] == point[other[0]] for point in points) and _are_tied(
                space, base, one, other, max(point[one[0]] for point in points)
            ):
                one += found.pop(second)
    return found


def _are_tied(space: Space, base: Point, one: Axes, other: Axes, largest: int) -> bool:
    """Other axes may be tied to both, so it is enough that neither can grow alone."""
    size = max(largest, base[one[0]] + 1)
    return not any(space.runs(moved(base, axes, size)) for axes in (one, other))


def plan_padded(
    demand: Demand, request: ShapeRequest, dimensions: Sequence[Axes], costs: Costs, *, from_one: bool
) -> list[Box]:
    """With `from_one`, ranges that the user did not give start as low in these dimensions as they can."""
    space, most = demand.space, request.max_padded_profiles
    steps = [box.max for box in demand.given if box.min == box.max]
    ranges = ranges_within_bounds(space, [box for box in demand.given if box.min != box.max], demand.traffic)
    if not ranges:
        traffic = dict.fromkeys(steps, 1) or demand.traffic
        ranges = covering_ranges(space, traffic, most, request.headroom)
        for axes in dimensions if from_one else ():
            ranges = [
                box._replace(min=furthest(space, box.min, axes, min(box.min[axes[0]], 1), 1))
                for box in ranges
            ]
    if not steps:
        if most <= len(ranges):
            raise InputError(
                f"--max-profiles {most} leaves no exact profile to pad to, beside the ranges",
                f"give at least {len(ranges) + 1}",
            )
        traffic = {p: n for p, n in demand.traffic.items() if any(box.holds(p) for box in ranges)}
        if not traffic or (demand.given and sum(traffic.values()) < ENOUGH_TRAFFIC):
            traffic = Counter(traffic) + Counter(_made_up(space, ranges, dimensions))
        steps = choose_steps(space, traffic, dimensions, most - len(ranges), costs)
    exact = [Box(point, point, point) for point in sorted(steps, key=space.volume)]
    return exact + [box for box in ranges if box not in exact]


def _made_up(space: Space, ranges: Sequence[Box], dimensions: Sequence[Axes]) -> Mapping[Point, int]:
    """With no traffic to go by, each doubling of a size is taken to get as many requests as the last."""
    traffic: dict[Point, int] = {}
    count = max(2, round(_MADE_UP_REQUESTS ** (1 / len(dimensions))))
    for box in ranges:
        points = [box.opt]
        for axes in dimensions:
            low, high = max(box.min[axes[0]], 1), max(box.max[axes[0]], 1)
            sizes = np.geomspace(low, high, count).round().astype(int).tolist()
            points = [moved(point, axes, size) for point in points for size in sizes]
        for point in points:
            traffic[point] = traffic.get(point, 0) + 1
    return traffic


def span(boxes: Sequence[Box], axes: Axes) -> tuple[int, int]:
    """The least and greatest size of a dimension that may be padded or run."""
    return max(1, lowest(box.min for box in boxes)[axes[0]]), highest(box.max for box in boxes)[axes[0]]


def seconds_a_call(demand: Demand, boxes: Sequence[Box], dimensions: Sequence[Axes], costs: Costs) -> float:
    """The estimated mean over the traffic, if these dimensions are padded."""
    space, free = demand.space, [axis for axes in dimensions for axis in axes]
    steps = [box.max for box in boxes if box.min == box.max]
    holders = [(Box(moved(step, free, 0), step, step), costs.work(space.volume(step))) for step in steps]
    total = 0.0
    for point, count in demand.traffic.items():
        work = next((work for box, work in holders if box.holds(point)), None)
        total += count * (costs.work_in_a_range(space.volume(point)) if work is None else work)
    return costs.floor + total / sum(demand.traffic.values())
