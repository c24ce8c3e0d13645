"""Time engines in turns, so that whatever disturbs the machine meets them all alike."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Call = Callable[[], object]
Times = NDArray[np.float64]  # seconds a call, by round and then by engine

ROUNDS = 20  # with fewer than 15, no ratio has an interval
_WARM_CALLS, _WARM_SECONDS = 24, 2  # a range replays a shape as a CUDA graph after 16 calls
_TURN_SECONDS = 0.003
_LONG_CALL_SECONDS = 0.05  # the cache that another engine left cold no longer shows in it
_PATIENCE = 10
_STANDARD_SCORE = 3.3  # 99.9%


class Ratio(NamedTuple):
    """The true ratio lies between `low` and `high`, at a confidence of 99.9%."""

    low: float
    value: float
    high: float


class Turns:
    def __init__(self, calls: Sequence[Call], clock: Callable[[], float] | None = None) -> None:
        """Warms each up."""
        self._calls, self._clock = calls, clock or time.perf_counter
        slowest = max(map(self._warm_up, calls))
        self._repeats = 1 if slowest > _LONG_CALL_SECONDS else max(3, math.ceil(_TURN_SECONDS / slowest))

    def take(self, rounds: int = ROUNDS) -> Times:
        """A round goes there and back, which cancels a steady drift. They take it in turn to start."""
        times, order = np.zeros((rounds, len(self._calls))), list(range(len(self._calls)))
        for row in times:
            for place in (*order, *reversed(order)):
                row[place] += median(self._timed(self._calls[place]) for _ in range(self._repeats)) / 2
            order.reverse()
        return times

    def take_for(self, seconds: float, limit: float | None = None) -> Times:
        """It goes on for longer while the ratio of two engines may lie on either side of `limit`."""
        started, times = self._clock(), self.take()
        while (spent := self._clock() - started) < seconds * _PATIENCE:
            if spent >= seconds and not (limit and (ratio := ratio_of(times)).low <= limit < ratio.high):
                break
            times = np.concatenate([times, self.take()])
        return times

    def _warm_up(self, call: Call) -> float:
        call()  # it may compile
        times = [self._timed(call)]
        while len(times) < _WARM_CALLS and sum(times) < _WARM_SECONDS:
            times.append(self._timed(call))
        return median(times)

    def _timed(self, call: Call) -> float:
        start = self._clock()
        call()
        return self._clock() - start


def ratio_of(times: Times) -> Ratio:
    """The second engine's time over the first's. The sign test's interval assumes no kind of noise."""
    ratios = np.sort(times[:, 1] / times[:, 0])
    outside = math.floor((len(ratios) - _STANDARD_SCORE * math.sqrt(len(ratios))) / 2)
    low, high = (ratios[outside - 1], ratios[-outside]) if outside > 0 else (0, math.inf)
    return Ratio(float(low), float(np.median(ratios)), float(high))
