"""How much of some traffic an engine's profiles take, and how well."""

import heapq
import math
from collections.abc import Iterable, Sequence

from farm.records.base import Record
from farm.records.padding import Padding, Router
from farm.records.profile import Profile, Sizes, first_fit, is_exact
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import has_static_sizes


class Coverage(Record):
    """Each share is of all the requests, from 0 to 1."""

    requests: int
    coverage: float  # exact and range together
    exact: float
    range: float
    missed: float
    shares: tuple[float, ...]  # for each profile, of the requests that it runs
    misses: tuple[Observation, ...]  # the commonest
    padded: float = 0.0  # these are among the exact ones
    waste: float = 0.0  # the input elements that padding adds, as a share of the requests' own


def measure_coverage(
    profiles: Sequence[Profile],
    observations: Iterable[Observation],
    inputs: Sequence[TensorSpec] = (),
    top: int = 10,
    padding: Padding | None = None,
) -> Coverage:
    """With `inputs`, a request that differs from the model's static sizes is a miss too."""
    hits = [0] * max(len(profiles), 1)
    misses = []
    router, padded, own, added = Router(profiles, padding or {}), 0, 0, 0
    for seen in observations:
        route = router.route(seen.shapes, seen.values)
        index = route.profile if route else first_fit(profiles, seen.shapes, seen.values)
        if index is None or not all(
            has_static_sizes(tensor, seen.shapes.get(tensor.name)) for tensor in inputs
        ):
            misses.append(seen)
        else:
            hits[index] += seen.count
            if padding:
                size = _elements(profiles[index], seen.shapes)
                own += seen.count * size
                if route and route.steps:
                    padded += seen.count
                    added += seen.count * (_elements(profiles[index], route.shapes) - size)
    covered, missed = sum(hits), sum(seen.count for seen in misses)
    exact = sum(count for count, profile in zip(hits, profiles or [{}], strict=True) if is_exact(profile))
    total = covered + missed
    return Coverage(
        requests=total,
        coverage=covered / total if total else 1.0,
        exact=exact / (total or 1),
        range=(covered - exact) / (total or 1),
        missed=missed / (total or 1),
        shares=tuple(count / (total or 1) for count in hits[: len(profiles)]),
        misses=tuple(heapq.nlargest(top, misses, key=lambda seen: seen.count)),
        padded=padded / (total or 1),
        waste=added / (own or 1),
    )


def _elements(profile: Profile, shapes: Sizes) -> int:
    return sum(math.prod(shapes[name]) for name, bounds in profile.items() if bounds.kind == "shape")
