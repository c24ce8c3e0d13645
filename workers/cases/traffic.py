"""A few requests that stand for a job's traffic, to time engines on."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from farm.records.profile import Profile, counted_by_value, first_fit
from farm.records.shape_request import Observation
from farm.workers.cases.making import Generator
from farm.workers.graph.nodes import Array
from farm.workers.pipeline.task import BuildTask, Conversion

MOST_SHAPES = 12  # each takes half a second or more to compile, in each engine


class Timed(NamedTuple):
    feed: dict[str, Array]
    share: float


def typical_requests(task: BuildTask, conversion: Conversion, profiles: Sequence[Profile]) -> list[Timed]:
    """A sample goes before made-up data, since a model's work may depend on its data."""
    generator = Generator(task, conversion)
    counted = counted_by_value(profiles)
    served = [o for o in task.spec.shapes.observations if first_fit(profiles, o.shapes, o.values) is not None]
    if not served or any(tensor.dtype == "string" for tensor in conversion.signature.inputs):
        return [Timed(generator.samples[0], 1)]

    def feed_for(seen: Observation) -> dict[str, Array]:
        values = {name: seen.values[name] for name in counted}
        for sample in generator.samples:
            has_shapes = all(sample[n].shape == shape for n, shape in seen.shapes.items() if n in sample)
            if has_shapes and all(tuple(sample[name].ravel()) == own for name, own in values.items()):
                return sample
        return generator.feed(seen.shapes, values, seed=0)

    return [Timed(feed_for(seen), share) for seen, share in spread(served)]


def spread(traffic: Sequence[Observation]) -> list[tuple[Observation, float]]:
    """With many shapes, those at evenly spaced quantiles of size. The shares add up to 1."""
    ordered = sorted(traffic, key=lambda seen: sum(map(math.prod, seen.shapes.values())))
    counts = np.array([seen.count for seen in ordered], float)
    shares = counts / counts.sum()
    if len(ordered) <= MOST_SHAPES:
        return list(zip(ordered, shares.tolist(), strict=True))
    places = np.searchsorted(shares.cumsum(), (np.arange(MOST_SHAPES) + 0.5) / MOST_SHAPES)
    return [(ordered[place], count / MOST_SHAPES) for place, count in Counter(places.tolist()).items()]
