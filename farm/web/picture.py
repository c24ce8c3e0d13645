"""Requests as dots, and profiles as boxes over them. Places are in percent, so the picture fits any width."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from farm.records.padding import Padding, Router
from farm.records.profile import Profile, first_fit, is_exact
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.coverage import Coverage, measure_coverage
from farm.shapes.dimensions import has_static_sizes
from farm.web.labels import Label, spread
from farm.web.scale import MARGIN, Scale
from farm.web.shape_axes import Axis, find_axes

MOST_DOTS = 1500  # past this, neighbours are merged
MOST_BOXES = 24  # past this, only the busiest profiles are drawn
MISS = -1
_SMALLEST_RADIUS, _LARGEST_RADIUS = 1.2, 13.0  # pixels

# Two sizes, and the profile that takes the request: MISS if none does, None with no engine to ask.
_Place = tuple[int, int, int | None]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float
    profile: int | None
    requests: int
    label: str


@dataclass(frozen=True)
class Box:
    profile: int
    left: float
    top: float
    width: float
    height: float
    opt: tuple[float, float]

    @property
    def label(self) -> Label:
        """At its upper right corner. A point is drawn as a square, which the label has to clear."""
        offset = (4, -4) if self.width or self.height else (20, -8)
        return Label((self.profile,), round(self.left + self.width, 2), self.top, *offset)


class Picture:
    """With one axis that varies, a dot's height is its count. `profiles` is None with no engine to ask."""

    def __init__(
        self,
        observations: Sequence[Observation],
        profiles: Sequence[Profile] | None,
        inputs: Sequence[TensorSpec] = (),
        x: str = "",
        y: str = "",
        padding: Padding | None = None,
    ) -> None:
        self.profiles = profiles or ()
        self.padding = padding or {}
        self._router = Router(self.profiles, self.padding)
        self.requests = sum(seen.count for seen in observations)
        self.distinct = len(observations)
        self.commonest = heapq.nlargest(10, observations, key=lambda seen: seen.count)
        self.coverage: Coverage | None = None
        if profiles is not None and observations:
            self.coverage = measure_coverage(profiles, observations, inputs, padding=padding)
        self.axes = find_axes(observations, self.profiles, inputs)
        self.dots: list[Dot] = []
        self.boxes: list[Box] = []
        self.steps: list[Box] = []  # for each exact profile, the requests that it holds once they are padded
        self.labels: list[Label] = []
        self.chosen: dict[str, str] = {}  # the axes, as an address names them
        self._undrawn: list[Observation] = []  # requests that lack an axis of the picture
        if self.axes:
            across = _choose(self.axes, x)
            others = [axis for axis in self.axes if axis is not across]
            up = _choose(others, y) if others else None
            self.chosen = {"x": across.position} | ({"y": up.position} if up else {})
            self._draw(observations, inputs, across, up)
        self.undrawn = sum(seen.count for seen in self._undrawn)
        self.commonest_undrawn = heapq.nlargest(10, self._undrawn, key=lambda seen: seen.count)

    def _draw(
        self, observations: Sequence[Observation], inputs: Sequence[TensorSpec], across: Axis, up: Axis | None
    ) -> None:
        counts: Counter[_Place] = Counter()
        for seen in observations:
            x, y = across.of(seen), up.of(seen) if up else 0
            if x is None or y is None:
                self._undrawn.append(seen)
            else:
                counts[x, y, self._taker(seen, inputs)] += seen.count
        self.is_histogram = up is None
        self.x = Scale(across.label, [*(x for x, _, _ in counts), *self._bounds(across)])
        if up:
            self.y = Scale(up.label, [*(y for _, y, _ in counts), *self._bounds(up)], is_upward=True)
        else:
            counts = Counter({(x, count, taker): count for (x, _, taker), count in counts.items()})
            self.y = Scale("requests", [0, *counts.values()], is_upward=True, may_be_log=False)
        self.dots = self._dots(counts)
        shares = self.coverage.shares if self.coverage else [0.0] * len(self.profiles)
        busiest = heapq.nlargest(MOST_BOXES, range(len(self.profiles)), key=shares.__getitem__)
        boxes = (self._box(index, across, up) for index in busiest)
        self.boxes = sorted(boxes, key=lambda box: -box.width * box.height)
        self.labels = spread(box.label for box in self.boxes)
        exact = [index for index in sorted(busiest) if self.padding and is_exact(self.profiles[index])]
        self.steps = [self._step(index, exact, across, up) for index in reversed(exact)]

    def _taker(self, seen: Observation, inputs: Sequence[TensorSpec]) -> int | None:
        if self.coverage is None:
            return None
        padded = self._router.route(seen.shapes, seen.values)
        index = padded.profile if padded else first_fit(self.profiles, seen.shapes, seen.values)
        is_wellformed = all(has_static_sizes(tensor, seen.shapes.get(tensor.name)) for tensor in inputs)
        return index if index is not None and is_wellformed else MISS

    def _bounds(self, axis: Axis) -> list[int]:
        return [size for profile in self.profiles for size in axis.within(profile)]

    def _dots(self, counts: Counter[_Place]) -> list[Dot]:
        placed = [(self.x.place(p[0]), self.y.place(p[1]), p) for p, _ in counts.most_common()]
        groups = [[entry] for entry in placed]
        cell = 1.0
        while len(groups) > MOST_DOTS:
            cells: dict[tuple[object, ...], list[tuple[float, float, _Place]]] = {}
            for x, y, place in placed:
                # A miss never merges with a hit. Hits of several profiles do, once the cells are large.
                kind = place[2] if cell < 4 else place[2] == MISS
                cells.setdefault((x // cell, y // cell, kind), []).append((x, y, place))
            groups, cell = list(cells.values()), cell * 1.4
        totals = [sum(counts[place] for _, _, place in group) for group in groups]
        # Areas grow with counts. Where many dots are near the largest, all shrink, so that they stay apart.
        largest = max(totals, default=1) or 1
        widest = min(_LARGEST_RADIUS, 60 / math.sqrt(max(sum(totals) / largest, 1)))
        dots = []
        for [(x, y, place), *merged], total in zip(groups, totals, strict=True):
            label = f"{self.x.label} {place[0]}" + (
                "" if self.is_histogram else f", {self.y.label} {place[1]}"
            )
            label += f" and {len(merged):,} more nearby" if merged else ""
            radius = _SMALLEST_RADIUS + widest * math.sqrt(total / largest)
            dots.append(Dot(x, y, round(radius, 1), place[2], total, label))
        return sorted(dots, key=lambda dot: (dot.profile == MISS, -dot.radius))

    def _box(self, index: int, across: Axis, up: Axis | None) -> Box:
        profile = self.profiles[index]
        left, opt_x, right = map(self.x.place, across.within(profile))
        bottom, opt_y, top = map(self.y.place, up.within(profile)) if up else (100 - MARGIN, 100 - MARGIN, 0)
        return Box(index, left, top, round(right - left, 2), round(bottom - top, 2), (opt_x, opt_y))

    def _step(self, index: int, exact: Sequence[int], across: Axis, up: Axis | None) -> Box:
        """On a histogram it starts where the step below ends. Otherwise smaller ones are drawn over it."""

        def start(axis: Axis) -> int:
            own = axis.within(self.profiles[index])[0]
            fills = (dimension.inputs.get(axis.tensor) for dimension in self.padding.values())
            if not any(fill and axis.index in fill.axes for fill in fills):
                return own
            below = [size for n in exact if (size := axis.within(self.profiles[n])[0]) < own and not up]
            return max(below, default=min(self._bounds(axis)))

        box, left = self._box(index, across, up), self.x.place(start(across))
        height = round(self.y.place(start(up)) - box.top, 2) if up else box.height
        return Box(index, left, box.top, round(box.left - left, 2), height, box.opt)


def _choose(axes: Sequence[Axis], name: str) -> Axis:
    return next((axis for axis in axes if name in (axis.label, axis.position, *axis.aliases)), axes[0])
