"""Requests that are out of the usual, and on which padding may show although it does not on most."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from farm.records.padding import Padded
from farm.workers.cases.inputs import MASK
from farm.workers.cases.making import Generator
from farm.workers.graph.nodes import Array
from farm.workers.pad.fills import compared_with

Feed = dict[str, Array]

_FAR = 4  # times an input's peak
_FAR_SLACK = 50  # large offsets cancel, and leave their rounding behind
_MOST_TOKENS = 3


@dataclass(frozen=True)
class Variant:
    feed: Feed
    slack: float = 1  # times the tolerance
    may_start_hidden: bool = False  # a hidden position then sees no real one, and its result is arbitrary


def variants(feed: Feed, padded: Padded, generator: Generator) -> Iterator[Variant]:
    """A zero wins a maximum only among negative values, and a real mask may hide any position."""
    masks = {name: array for name, array in feed.items() if MASK.search(name)}
    others = {name: array for name, array in feed.items() if name not in masks and padded.fills(name)}
    floats = {name: np.abs(array) for name, array in others.items() if array.dtype.kind in "fV"}
    for sign in (-1, 1) if floats else ():
        for offset, slack in ((0, 1), (_FAR, _FAR_SLACK)):
            moved = {n: (sign * (a + offset * a.max(initial=0))).astype(a.dtype) for n, a in floats.items()}
            yield Variant(feed | moved, slack)
    for name, array in others.items():
        tokens = compared_with(name, array.dtype, generator) if array.dtype.kind in "iu" else ()
        for token in list(dict.fromkeys(tokens))[:_MOST_TOKENS]:
            for place in (0, -1):
                marked = array.copy()
                marked[..., place] = token
                yield Variant(feed | {name: marked})
    flags = {name: mask for name, mask in masks.items() if mask.ndim and np.isin(mask, (0, 1)).all()}
    if flags:
        random = np.random.default_rng(0)
        yield Variant(feed | {name: _with_holes(mask, random) for name, mask in flags.items()})
    for hidden in (0, 1):
        if left := dict(_padded_on_the_left(flags, padded, hidden)):
            yield Variant(feed | left, may_start_hidden=True)


def _with_holes(mask: Array, random: np.random.Generator) -> Array:
    holes = random.random(mask.shape) < 0.4
    holes[..., 0] = False
    return np.asarray(holes ^ (mask != 0), mask.dtype)


def _padded_on_the_left(masks: Feed, padded: Padded, hidden: int) -> Iterator[tuple[str, Array]]:
    """By so little that a model which counts its way to the last position still lands on a real one."""
    for name, mask in masks.items():
        for axis, size, _ in padded.fills(name):
            if (mask.ndim, axis) == (2, 1) and size >= 3:
                row = np.where(np.arange(size) < max(size // 4, 1), hidden, 1 - hidden)
                yield name, np.broadcast_to(row, mask.shape).astype(mask.dtype)
