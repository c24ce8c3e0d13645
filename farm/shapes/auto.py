"""The `auto` strategy: exact profiles for the busiest shapes, then ranges for the rest."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from farm.errors import ModelError
from farm.shapes.corners import Group, Rejected, enclosing_group, runnable_groups
from farm.shapes.headroom import widen
from farm.shapes.space import Box, Point, Space, lowest, moved, tied_axes
from farm.units import counted

Traffic = Mapping[Point, int]

# An exact profile runs about 1.4 times as fast as a range, and costs half a build. To earn that, a shape has:
_LEAST_SHARE = 0.05  # this share of all requests,
_STANDS_OUT = 1.5  # this many times the requests of the rarer half of the other shapes,
_BEYOND_CHANCE = 2.5  # and this many standard deviations more than if all were equally likely.

_LEAST_SAVING = 0.4  # of the memory that a range's requests are given, for a split to be worth a profile
_LEAST_OVERALL_SAVING = 0.1  # of the memory that all ranges' requests are given
_FEWEST_TO_SPLIT = 4  # distinct shapes; fewer say too little about the shapes between them
_SPLITS_TRIED = 3  # for each range, on the model
_DOMINANT_SHARE = 0.2  # of a range's requests, for its commonest shape to be its opt


class _Split(NamedTuple):
    saving: float
    lower: Group
    upper: Group


def plan_auto(
    space: Space, traffic: Traffic, max_profiles: int, headroom: float
) -> tuple[list[Box], list[str]]:
    """Profiles and warnings.

    Exact profiles come first, and no range has their opt; ranges split for memory do not overlap. So the
    first profile that fits is also the one with the nearest opt.
    """
    rejected = Rejected(space, traffic)
    hot, groups = _cover(space, traffic, max_profiles, rejected, keep_room=headroom > 0)
    weights = {**traffic, **dict.fromkeys(hot, 0)}
    if len(groups) == 1:  # a lower min costs no memory, and takes in the shapes below the range's own
        floor = lowest([groups[0].min, *hot])
        groups[0].min = floor if space.runs(floor) else groups[0].min
    _split_for_memory(space, groups, weights, max_profiles - len(hot))
    warnings = (
        widen(space, groups, [point for group in groups for point in group.points], headroom)
        if headroom
        else []
    )
    groups.sort(key=lambda group: space.memory(group.max))
    ranges = [Box(group.min, _opt(group, weights, rejected), group.max) for group in groups]
    exact = [Box(point, point, point) for point in hot]
    return exact + [box for box in ranges if box not in exact], rejected.warnings() + warnings


def plan_within_bounds(space: Space, given: Sequence[Box], traffic: Traffic, max_profiles: int) -> list[Box]:
    """The user's profiles, after exact ones for the busiest shapes in their ranges."""
    exact = [box for box in given if box.min == box.max]
    ranges = ranges_within_bounds(space, [box for box in given if box not in exact], traffic)
    taken = {box.min for box in exact}
    inside = {p: n for p, n in traffic.items() if p not in taken and any(box.holds(p) for box in ranges)}
    hot = filter(space.runs, _hot_shapes(inside, max(max_profiles - len(given), 0)))
    return [Box(point, point, point) for point in hot] + exact + ranges


def ranges_within_bounds(space: Space, ranges: Sequence[Box], traffic: Traffic) -> list[Box]:
    """An opt that was left at the max moves to the traffic's typical size."""
    tuned = []
    for box in ranges:
        inside = list(filter(box.holds, traffic))
        typical = _typical(inside, traffic) if inside else box.opt
        opt = tuple(
            seen if own == top else own for own, top, seen in zip(box.opt, box.max, typical, strict=True)
        )
        tuned.append(box._replace(opt=opt) if space.runs(opt) else box)
    return tuned


def covering_ranges(space: Space, traffic: Traffic, most: int, headroom: float) -> list[Box]:
    """As few ranges as hold all the traffic."""
    rejected = Rejected(space, traffic)
    _, groups = _cover(space, traffic, most, rejected, keep_room=True)
    if headroom:
        widen(space, groups, [point for group in groups for point in group.points], headroom)
    groups.sort(key=lambda group: space.memory(group.max))
    return [Box(group.min, _opt(group, traffic, rejected), group.max) for group in groups]


def _cover(
    space: Space, traffic: Traffic, max_profiles: int, rejected: Rejected, keep_room: bool
) -> tuple[list[Point], list[Group]]:
    """The exact shapes, and ranges for the others. Covering every request comes before any exact profile."""
    hot = list(filter(rejected.check, _hot_shapes(traffic, max_profiles)))
    for kept in range(len(hot), -1, -1):
        # Headroom is counted from all that was seen, so then the ranges hold the exact shapes too.
        rest = [point for point in traffic if keep_room or point not in hot[:kept]]
        if not rest:
            return hot, []
        groups = runnable_groups(space, rest, max_profiles - kept, rejected)
        if groups is not None and len(groups) <= max_profiles - kept:
            return hot[:kept], groups
    points = [point for point in traffic if point not in rejected.counts]
    if group := enclosing_group(space, points):
        return hot[: max_profiles - 1], [group]
    whole = Group.around(points)
    corner = whole.max if space.fault(whole.max) else whole.min
    raise ModelError(
        f"the samples do not fit in {counted(max_profiles, 'profile')} that the "
        f"model can run. One range has the corner {space.describe(corner)}, where {space.fault(corner)}",
        "raise --max-profiles, or give a --min-shapes and --max-shapes that the model can run",
        code="bad-profile",
    )


def _hot_shapes(traffic: Traffic, most: int) -> list[Point]:
    """The shapes that earn an exact profile, busiest first. Each is judged against those after it."""
    ranked = sorted(traffic, key=traffic.__getitem__, reverse=True)
    counts = [traffic[point] for point in ranked]
    total = sum(counts)
    for rank, count in enumerate(counts[:most]):
        if count < _LEAST_SHARE * total or not _stands_out(counts[rank:]):
            return ranked[:rank]
    return ranked[:most]


def _stands_out(counts: Sequence[int]) -> bool:
    if len(counts) == 1:
        return True
    rarer = counts[-(len(counts) // 2) :]
    mean = sum(counts) / len(counts)
    deviation = math.sqrt(mean * (1 - 1 / len(counts)))
    return counts[0] >= max(_STANDS_OUT * sum(rarer) / len(rarer), mean + _BEYOND_CHANCE * deviation)


def _split_for_memory(space: Space, groups: list[Group], weights: Traffic, most: int) -> None:
    """A context gets the memory that its profile's max needs, whatever it runs. Make that less for most."""
    splits: dict[int, _Split | None] = {}
    while 0 < len(groups) < most:
        for index, group in enumerate(groups):
            if index not in splits:
                splits[index] = _best_split(space, group, weights)
        found = [(split, index) for index, split in splits.items() if split]
        if not found:
            return
        split, index = max(found, key=lambda entry: entry[0].saving)
        if split.saving < _LEAST_OVERALL_SAVING * sum(_load(space, group, weights) for group in groups):
            return
        groups[index] = split.lower
        groups.append(split.upper)
        del splits[index]


def _load(space: Space, group: Group, weights: Traffic) -> int:
    return space.memory(group.max) * sum(map(weights.__getitem__, group.points))


def _best_split(space: Space, group: Group, weights: Traffic) -> _Split | None:
    if len(group.points) < _FEWEST_TO_SPLIT:
        return None
    cuts = [cut for axes in tied_axes(space, group.points) if (cut := _best_cut(space, group, axes, weights))]
    load = _load(space, group, weights)
    splits = []
    for _, axes, limit in sorted(cuts)[:_SPLITS_TRIED]:
        lower = Group.around([point for point in group.points if point[axes[0]] <= limit])
        upper = Group.around([point for point in group.points if point[axes[0]] > limit])
        # Each half starts as low as it can without overlap, so that the cut leaves no gap.
        for half, floor in ((lower, group.min), (upper, moved(group.min, axes, limit + 1))):
            half.min = floor if space.runs(floor) else half.min
        if space.runs(lower.min, lower.max, upper.min, upper.max):
            splits.append(
                _Split(load - _load(space, lower, weights) - _load(space, upper, weights), lower, upper)
            )
    best = max(splits, key=lambda split: split.saving, default=None)
    return best if best and best.saving >= max(_LEAST_SAVING * load, 1) else None


def _best_cut(
    space: Space, group: Group, axes: list[int], weights: Traffic
) -> tuple[int, list[int], int] | None:
    """The load, by input volume, after the best cut across these axes; the axes; the lower half's limit."""
    layers: dict[int, list[Point]] = {}
    for point in sorted(group.points, key=itemgetter(axes[0])):
        layers.setdefault(point[axes[0]], []).append(point)
    tops = [tuple(map(max, zip(*layer, strict=True))) for layer in layers.values()]
    below = list(accumulate(tops, _higher))
    above = list(accumulate(reversed(tops), _higher))[::-1]
    requests = list(accumulate(sum(map(weights.__getitem__, layer)) for layer in layers.values()))
    cuts = []
    for index, (limit, layer) in enumerate(list(layers.items())[:-1]):
        leaves_one_shape = index == 0 and len(layer) == 1  # an exact profile that was not earned
        if not leaves_one_shape and 0 < requests[index] < requests[-1]:
            load = requests[index] * space.volume(below[index])
            load += (requests[-1] - requests[index]) * space.volume(above[index + 1])
            cuts.append((load, axes, limit))
    return min(cuts, default=None)


def _higher(first: Point, second: Point) -> Point:
    return tuple(map(max, first, second))


def _opt(group: Group, weights: Traffic, rejected: Rejected) -> Point:
    points = list(group.points)
    while points:
        if rejected.check(typical := _typical(points, weights)):
            return typical
        points.remove(typical)
    return group.max


def _typical(points: list[Point], weights: Traffic) -> Point:
    """A shape that was seen: the commonest if it dominates, or else the nearest to the median request."""
    points = [point for point in points if weights[point]] or points
    counts = [weights[point] or 1 for point in points]
    most, total = max(counts), sum(counts)
    if most >= _DOMINANT_SHARE * total:
        candidates = [point for point, count in zip(points, counts, strict=True) if count == most]
    else:
        candidates = points
    distances = [0.0] * len(candidates)
    for axis, column in enumerate(zip(*points, strict=True)):
        if spread := max(column) - min(column):
            median = _median(column, counts)
            distances = [
                distance + abs(point[axis] - median) / spread
                for distance, point in zip(distances, candidates, strict=True)
            ]
    return min(zip(distances, candidates, strict=True))[1]


def _median(sizes: Sequence[int], counts: Sequence[int]) -> int:
    ordered = sorted(zip(sizes, counts, strict=True))
    half = sum(counts) / 2
    passed = accumulate(count for _, count in ordered)
    return next(size for (size, _), requests in zip(ordered, passed, strict=True) if requests > half)
