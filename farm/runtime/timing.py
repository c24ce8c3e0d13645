"""Time each profile as a server would see it: NumPy in, NumPy out, one call after another."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from farm.records.profile import Bounds
from farm.records.results import ProfileTiming
from farm.runtime.ports import Port
from farm.runtime.runner import Runner

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle
    from farm.runtime.loading import LoadedEngine

_MIN_CALLS = 10
_WARM_UP_SHARE = 0.25  # of the time; TensorRT-RTX swaps in faster kernels while a range profile runs


def engine_of(runner: "Runner | Bundle") -> "LoadedEngine | Bundle":
    """A bundle is its own runner."""
    return runner.engine if isinstance(runner, Runner) else runner


def time_profiles(runner: "Runner | Bundle", seconds: float) -> Iterator[ProfileTiming]:
    """Run each profile at its opt shapes for about `seconds`."""
    engine = engine_of(runner)
    for index, profile in enumerate(engine.result.profiles or ({},)):
        feed = {port.name: filler(port, profile.get(port.name)) for port in engine.inputs}
        _time_calls(runner, feed, index, seconds * _WARM_UP_SHARE)
        times = _time_calls(runner, feed, index, seconds)
        yield ProfileTiming(
            profile=index,
            gpu=str(engine.gpu),
            shapes={name: array.shape for name, array in feed.items()},
            median_ms=1e3 * float(np.median(times)),
            p99_ms=1e3 * float(np.percentile(times, 99)),
            calls_per_second=len(times) / sum(times),
            activation_bytes=engine.activation_bytes(index),
        )


def filler(port: Port, bounds: Bounds | None) -> NDArray[Any]:
    """Ones suit nearly any mask, table or divisor. Floats are random, as a GPU multiplies zeros faster."""
    if bounds and bounds.kind == "values":
        return np.array(bounds.opt, port.dtype).reshape(() if not port.engine_shape else -1)
    shape = bounds.opt if bounds else port.engine_shape
    if port.dtype.kind in "iub" or "mask" in port.name.lower():
        return np.ones(shape, port.dtype)
    return np.asarray(np.random.default_rng(0).random(shape, np.float32), port.dtype)


def _time_calls(runner: "Runner | Bundle", feed: dict[str, Any], profile: int, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _MIN_CALLS:
        runner.run(feed, profile=profile)
        times.append(time.perf_counter() - start)
    return times
