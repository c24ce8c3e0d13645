"""Pad and cut arrays on the host. The proof, verification and `Engine` all pad with this code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.records.padding import Padded, Shape

Fills = Sequence[tuple[int, int, float | None]]


def corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def pad_into(target: NDArray[Any], array: NDArray[Any], fills: Fills) -> None:
    if not fills:
        target[...] = array
        return
    target[corner(array.shape)] = array
    for axis, size, value in fills:  # each covers whatever those before it copied from beyond its size
        before = (slice(None),) * axis
        target[(*before, slice(size, None))] = target[(*before, slice(1))] if value is None else value


def pad_feed(feed: Mapping[str, NDArray[Any]], padded: Padded) -> dict[str, NDArray[Any]]:
    grown = dict(feed)
    for name, array in feed.items():
        if fills := padded.fills(name):
            grown[name] = np.empty(padded.shapes[name], array.dtype)
            pad_into(grown[name], array, fills)
    return grown


def cut_outputs(outputs: Mapping[str, Any], padded: Padded) -> dict[str, Any]:
    cut = {name for step in padded.steps for name in step.dimension.outputs}
    return {n: a[corner(padded.kept(n, a.shape))] if n in cut else a for n, a in outputs.items()}
