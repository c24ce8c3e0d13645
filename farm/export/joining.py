"""Run the requests that Triton hands over together as one call, or as few as the profiles allow.

Triton's Python backend passes a batch on as a list of requests, and leaves the joining to the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import FarmError
from farm.records.profile import Profile, first_fit
from farm.runtime import Engine

Arrays = Mapping[str, NDArray[Any]]


def run_joined(engine: Engine, feeds: Sequence[Arrays]) -> list[Arrays | FarmError]:
    """Each feed's outputs, or its own error. All the arrays of a feed have its rows on their first axis."""
    results: dict[int, Arrays | FarmError] = {}
    for members in plan_calls(engine.profiles, feeds):
        results |= zip(members, _run(engine, [feeds[member] for member in members]), strict=True)
    return [results[index] for index in range(len(feeds))]


def run_alone(engine: Engine, feed: Mapping[str, Any]) -> Mapping[str, Any] | FarmError:
    try:
        return engine.run(feed)
    except FarmError as error:
        return error


def plan_calls(profiles: Sequence[Profile], feeds: Sequence[Arrays]) -> Iterator[list[int]]:
    """The feeds of each call: as many as fit a profile, of those whose rows have the same shapes."""
    alike: dict[tuple[tuple[str, tuple[int, ...]], ...], list[int]] = {}
    for index, feed in enumerate(feeds):
        alike.setdefault(tuple((name, feed[name].shape[1:]) for name in sorted(feed)), []).append(index)
    for row_shapes, waiting in alike.items():
        while waiting:
            count, rows = len(waiting), sum(_rows(feeds[index]) for index in waiting)
            while count > 1 and first_fit(profiles, {n: (rows, *rest) for n, rest in row_shapes}, {}) is None:
                count -= 1
                rows -= _rows(feeds[waiting[count]])
            yield waiting[:count]
            waiting = waiting[count:]


def _run(engine: Engine, feeds: list[Arrays]) -> Sequence[Arrays | FarmError]:
    if len(feeds) > 1:
        ends = np.cumsum([_rows(feed) for feed in feeds])
        joined = run_alone(
            engine, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        )
        if not isinstance(joined, FarmError) and all(a.shape[:1] == (ends[-1],) for a in joined.values()):
            parts = zip(*(np.split(array, ends[:-1]) for array in joined.values()), strict=True)
            return [dict(zip(joined, arrays, strict=True)) for arrays in parts]
    # Also where the joined call failed, so that one bad request does not take the others with it.
    return [run_alone(engine, feed) for feed in feeds]


def _rows(feed: Arrays) -> int:
    return len(next(iter(feed.values())))
