"""Run the requests that Triton hands over together in as few calls as the profiles allow.

Triton's Python backend passes a batch on as a list of requests, and leaves the joining to the model.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import FarmError
from farm.export.batching import largest_batch
from farm.records.padding import Padded, Padding, Router, Shape, grow
from farm.records.profile import Profile, first_fit
from farm.runtime.padding import cut_outputs, pad_feed

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[Mapping[str, Any]], Mapping[str, Any]]
Row = tuple[tuple[str, Shape], ...]  # each input's shape, without its first axis

_PLACES_KEPT = 1 << 14


def run_alone(run: Run, feed: Mapping[str, Any]) -> Mapping[str, Any] | FarmError:
    try:
        return run(feed)
    except FarmError as error:
        return error


class Joiner:
    """Requests share a call if their rows have the same shapes, as they are or once they are padded."""

    def __init__(self, profiles: Sequence[Profile], padding: Padding) -> None:
        self._profiles = profiles
        self._router = Router(profiles, padding)
        self._largest = largest_batch(profiles)
        self._place = lru_cache(_PLACES_KEPT)(self._find_place)

    def run(self, run: Run, feeds: Sequence[Arrays]) -> list[Arrays | FarmError]:
        """Each feed's outputs, or its own error. All its arrays have its rows on their first axis."""
        results: dict[int, Arrays | FarmError] = {}
        for call in self._calls(feeds):
            joined = _run_joined(run, [(feeds[index], padded) for index, padded in call.items()])
            results |= zip(call, joined or (), strict=False)
        # The rest have no company, or their call failed, and one bad request must not take others with it.
        return [results.get(index) or run_alone(run, feed) for index, feed in enumerate(feeds)]

    def _calls(self, feeds: Sequence[Arrays]) -> Iterator[dict[int, Padded]]:
        """For each call that several feeds share, how each of them is padded."""
        waiting = {
            index: (_rows(feed), tuple((name, feed[name].shape[1:]) for name in sorted(feed)))
            for index, feed in enumerate(feeds)
        }
        while waiting:
            call = self._largest_call(waiting)
            for index in call or [next(iter(waiting))]:
                del waiting[index]
            if call:
                yield call

    def _largest_call(self, waiting: Mapping[int, tuple[int, Row]]) -> dict[int, Padded]:
        """The one that the first in line is part of."""
        own, first = next(iter(waiting.values()))
        most = min(self._largest, sum(rows for rows, _ in waiting.values()))
        for total in range(most, own, -1):
            if (place := self._place(total, first)) is None:
                continue
            call, room = {}, total
            for index, (rows, row) in waiting.items():
                if 0 < rows <= room and (theirs := self._place(total, row)) and theirs.shapes == place.shapes:
                    call[index], room = theirs, room - rows
            if not room and len(call) > 1:
                return call
        return {}

    def _find_place(self, total: int, row: Row) -> Padded | None:
        """How such rows are padded in a call of `total`: as `Engine` would, for which the proof holds."""
        shapes = {name: (total, *rest) for name, rest in row}
        if routed := self._router.route(shapes, {}):
            others = (s for s in routed.steps if all(0 not in f.axes for f in s.dimension.inputs.values()))
            return grow(shapes, list(others))
        # One call in a range costs more than several in the exact profiles that these rows would leave.
        is_faster_alone = self._router.route({name: (1, *rest) for name, rest in row}, {}) is not None
        return None if is_faster_alone or first_fit(self._profiles, shapes, {}) is None else grow(shapes, ())


def _run_joined(run: Run, members: Sequence[tuple[Arrays, Padded]]) -> list[Arrays] | None:
    feeds = [pad_feed(feed, _for_rows(padded, _rows(feed))) for feed, padded in members]
    ends = np.cumsum([_rows(feed) for feed in feeds])
    joined = run_alone(run, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    if isinstance(joined, FarmError) or any(array.shape[:1] != (ends[-1],) for array in joined.values()):
        return None
    parts = zip(*(np.split(array, ends[:-1]) for array in joined.values()), strict=True)
    return [
        cut_outputs(dict(zip(joined, arrays, strict=True)), padded)
        for arrays, (_, padded) in zip(parts, members, strict=True)
    ]


def _for_rows(padded: Padded, rows: int) -> Padded:
    return padded._replace(shapes={name: (rows, *shape[1:]) for name, shape in padded.shapes.items()})


def _rows(feed: Arrays) -> int:
    return len(next(iter(feed.values())))
