"""Run a case several times. Kernels that race, or read memory that nothing wrote, are wrong only at times."""

import math
import time

import numpy as np

from farm.runtime.runner import Runner
from farm.workers.verify.cases import Case
from farm.workers.verify.inputs import Array

_REPEATS = 7
_REPEATS_TO_A_REPLAY = 2
_SECONDS = 1.0
# Large in every float type. Not a NaN, which would spoil padding that is only multiplied by zero.
_LITTER = 0x64


def strays_on_repeat(runner: Runner, case: Case, first: dict[str, Array]) -> dict[str, Array]:
    """For each output that does not always equal that of the `first` run, the one that is furthest from it.

    The later runs replay a graph, as they will in service, and its kernels overlap the most.
    """
    for context in runner.contexts.values():
        if context.replays:
            context.replays.sightings_needed = _REPEATS_TO_A_REPLAY
    strays: dict[str, Array] = {}
    distances = dict.fromkeys(first, 0.0)
    deadline = time.monotonic() + _SECONDS
    for repeat in range(_REPEATS):
        if repeat >= _REPEATS_TO_A_REPLAY and time.monotonic() > deadline:
            break
        runner.fill_activations(_LITTER)  # or what is read too early would be the last run's right value
        for name, array in runner.run(case.feed, profile=case.profile).items():
            if (gap := distance(first[name], array)) > distances[name]:
                strays[name], distances[name] = array, gap
    return strays


def distance(first: Array, second: Array) -> float:
    """The largest difference. It is 0 only if the two are equal, with any NaNs in the same places."""
    if first.shape != second.shape:
        return math.inf
    differs = (first != second) & ((first == first) | (second == second))
    if not differs.any():
        return 0.0
    largest = float(np.abs(first[differs].astype(np.float64) - second[differs].astype(np.float64)).max())
    return largest if largest > 0 else math.inf  # a NaN, or integers that float64 cannot tell apart
