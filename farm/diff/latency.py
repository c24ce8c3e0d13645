"""Time two engines in turns, at the opt shapes of the profiles of both."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from farm.diff.sides import Device, Feed, Side, sizes_of
from farm.errors import InputError
from farm.records.difference import Latency, Served
from farm.records.profile import describe_inputs
from farm.runtime.runner import Runner
from farm.runtime.timing import engine_of, filler
from farm.runtime.turns import Turns, ratio_of
from farm.workers.cases.making import read_sample

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle

_MOST_SAMPLES = 4


def measure_latency(
    sides: Sequence[Side], device: Device, samples: Sequence[Path], seconds: float, limit: float | None
) -> tuple[str, list[Latency]]:
    """`limit` is the ratio above which the gate fails. Returns the GPU's name too."""
    runners = [side.open(device) for side in sides]
    gpu, feeds = str(engine_of(runners[0]).gpu), _feeds(sides, runners, samples)
    found = [_measure(sides, runners, feed, seconds, limit) for feed in feeds]
    if suspects := [place for place, own in enumerate(found) if is_slower(own, limit)]:
        # Where an engine lies in memory can cost it a few percent for as long as it is loaded.
        del runners
        runners = [side.open(device) for side in reversed(sides)][::-1]
        for place in suspects:
            again = _measure(sides, runners, feeds[place], seconds, limit)
            found[place] = min(found[place], again, key=lambda own: own.interval or ())
    return gpu, found


def is_slower(found: Latency, limit: float | None) -> bool:
    return bool(limit and found.interval and found.interval[0] > limit)


def is_undecided(found: Latency, limit: float | None) -> bool:
    return bool(limit and found.interval and found.interval[0] <= limit < found.interval[1])


def regressions(latency: Sequence[Latency], limit: float | None) -> Iterator[str]:
    for own in latency if limit else ():
        if own.after is None:
            yield f"it no longer takes {place_of(own)}"
        elif limit and own.ratio and is_slower(own, limit):
            yield f"it is {own.ratio - 1:.1%} slower at {place_of(own)} (limit: {100 * (limit - 1):.4g}%)"


def place_of(found: Latency) -> str:
    return describe_inputs(found.shapes, found.values)


def _measure(
    sides: Sequence[Side],
    runners: "Sequence[Runner | Bundle]",
    feed: Feed,
    seconds: float,
    limit: float | None,
) -> Latency:
    shapes, values = sizes_of(sides, feed)
    profiles = {
        n: own for n, side in enumerate(sides) if (own := side.profile_for(shapes, values)) is not None
    }
    turns = Turns([partial(runners[n].run, sides[n].in_own_types(feed)) for n in profiles])
    is_pair = len(profiles) == len(sides)
    times = turns.take_for(seconds, limit if is_pair else None)
    served = {
        n: Served(profile=own, median_ms=ms, activation_bytes=engine_of(runners[n]).activation_bytes(own))
        for (n, own), ms in zip(profiles.items(), 1e3 * np.median(times, axis=0), strict=True)
    }
    ratio = ratio_of(times) if is_pair else None
    return Latency(
        shapes=shapes,
        values=values,
        before=served.get(0),
        after=served.get(1),
        ratio=ratio and ratio.value,
        interval=ratio and (ratio.low, ratio.high),
    )


def _feeds(
    sides: Sequence[Side], runners: "Sequence[Runner | Bundle]", samples: Sequence[Path]
) -> list[Feed]:
    """A sample goes before made-up data, since a model's work may depend on its data."""
    inputs = sides[0].manifest.inputs
    feeds = {
        str(sizes_of(sides, feed)): feed for feed in _made_up(sides, runners) if len(feed) == len(inputs)
    }
    has_texts = not feeds  # which cannot be made up
    for path in reversed(samples):
        sample = read_sample(path, inputs)
        if (key := str(sizes_of(sides, sample))) in feeds or (has_texts and len(feeds) < _MOST_SAMPLES):
            feeds[key] = sample
    taken = [f for f in feeds.values() if any(s.profile_for(*sizes_of(sides, f)) is not None for s in sides)]
    if not taken:
        raise InputError("there are no inputs to time them on", "pass real inputs with --samples")
    return taken


def _made_up(sides: Sequence[Side], runners: "Sequence[Runner | Bundle]") -> Iterator[Feed]:
    for side, runner in zip(sides, runners, strict=True):
        for profile in side.manifest.profiles or ({},):
            yield {port.name: filler(port, profile.get(port.name)) for port in engine_of(runner).inputs}
