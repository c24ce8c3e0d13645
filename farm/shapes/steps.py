"""Choose the few shapes that requests are padded to, so that the traffic costs the least."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from farm.shapes.costs import Costs
from farm.shapes.space import Point, Space, moved

Axes = Sequence[int]  # those of one dimension

_MOST_CELLS = 2048  # the search takes their square
_MOST_LEVELS = 512
_KINDS_FOR_A_SHAPE = 4
_LEAST_SAVING = 0.002  # of the traffic's cost, for another profile


def choose_steps(
    space: Space, traffic: Mapping[Point, int], dimensions: Sequence[Axes], most: int, costs: Costs
) -> list[Point]:
    """The cheapest first. A request goes to the first that holds it, and to a range if none does."""
    # Requests are of one kind if they differ only in the dimensions that can be padded.
    free = [axis for axes in dimensions for axis in axes]
    kinds: dict[Point, Counter[Point]] = {}
    for point, count in traffic.items():
        kinds.setdefault(moved(point, free, 0), Counter())[tuple(point[a[0]] for a in dimensions)] += count
    busiest = sorted(kinds, key=lambda kind: -kinds[kind].total())[: _KINDS_FOR_A_SHAPE * most]
    cells: list[Point] = []
    places: list[Point] = []
    weights: list[int] = []
    for number, kind in enumerate(busiest):
        for sizes, count in _on_a_grid(kinds[kind], _MOST_CELLS // len(busiest)).items():
            point = kind
            for axes, size in zip(dimensions, sizes, strict=True):
                point = moved(point, axes, size)
            cells.append(point)
            places.append((number, -number, *sizes))
            weights.append(count)
    if not cells:
        return []
    grid, counts = np.array(places), np.array(weights, np.float64)
    volumes = np.array(list(map(space.volume, cells)), np.float64)
    asked = counts > 0
    holds = (grid[:, None] >= grid[None, asked]).all(axis=2)
    prices = np.where(holds, costs.work(volumes)[:, None], np.inf)
    while True:
        chosen = _search(prices, costs.work_in_a_range(volumes[asked]), counts[asked], most)
        if not (unrunnable := [index for index in chosen if not space.runs(cells[index])]):
            return [cells[index] for index in sorted(chosen, key=lambda index: (volumes[index], index))]
        prices[unrunnable] = np.inf


def _on_a_grid(requests: Counter[Point], most: int) -> dict[Point, int]:
    """Every combination of the sizes that are worth trying, with the requests that round up to it."""
    rank = len(next(iter(requests)))
    levels = []
    for dimension in range(rank):
        sizes = Counter[int]()
        for request, count in requests.items():
            sizes[request[dimension]] += count
        levels.append(_levels(sizes, max(2, min(_MOST_LEVELS, int(most ** (1 / rank))))))
    grid = dict.fromkeys(product(*(own.tolist() for own in levels)), 0)
    for request, count in requests.items():
        grid[tuple(int(own[own.searchsorted(n)]) for own, n in zip(levels, request, strict=True))] += count
    return grid


def _levels(sizes: Counter[int], most: int) -> Any:
    """Sizes that were seen, since the model runs those: the commonest, and a geometric ladder of the rest."""
    seen = np.array(sorted(sizes))
    if len(seen) <= most:
        return seen
    ladder = np.geomspace(seen[-1], max(seen[0], 1), most - most // 4).round()
    rungs = seen[seen.searchsorted(ladder, "right") - 1]
    return np.unique([*rungs, *(size for size, _ in sizes.most_common(most // 4))])


def _search(prices: Any, in_a_range: Any, counts: Any, most: int) -> list[int]:
    """Add the shape that saves most, then swap each for a better one, until none is left to add.

    `prices` has a row for each shape and a column for each request, and is infinite where it cannot hold it.
    """

    def best_beside(others: Sequence[int]) -> tuple[float, int]:
        served = np.minimum(prices, prices[list(others)].min(axis=0, initial=np.inf))
        totals = np.where(np.isinf(served), in_a_range, served) @ counts
        return float(totals.min()), int(totals.argmin())

    chosen: list[int] = []
    cost = float(in_a_range @ counts)
    while len(chosen) < most:
        lower, added = best_beside(chosen)
        more, unmoved = [*chosen, added], 1
        while unmoved < len(more):
            swapped, index = best_beside(more[1:])
            is_better = swapped < lower * (1 - 1e-9)
            more, lower = [*more[1:], index if is_better else more[0]], min(lower, swapped)
            unmoved = 1 if is_better else unmoved + 1
        if lower > cost * (1 - _LEAST_SAVING):
            break
        chosen, cost = more, lower
    return chosen
