"""Where a rounding error becomes a jump: across a threshold, or past a neighbour in a ranking.

The reference is run with its noise amplified. What jumps there may jump in the candidate too,
and only to the same value.
"""

from collections.abc import Sequence

import numpy as np

from farm.workers.graph.facts import Ranking
from farm.workers.graph.nodes import Array
from farm.workers.verify.formats import NEGLIGIBLE

AMPLIFIED = 5.0
_MIXED = 1.5  # an element that several flips move may get this much further than it did in any draw


def without_flips(error: Array, jumps: Sequence[Array], noise: float) -> tuple[Array, Array]:
    """The error that is left when each element is held to the nearest value that it was seen to jump to.

    An element that many flips move has more values than were seen, so it may lie anywhere among them. The
    second array says how far.
    """
    jumpy = np.any([~(np.abs(jump) <= noise) for jump in jumps], axis=0)
    own, left, leeway = error[jumpy], error.copy(), np.zeros_like(error)
    stacked = np.stack([np.zeros_like(own), *(jump[jumpy] for jump in jumps)])
    stacked[np.abs(stacked) <= noise] = 0
    left[jumpy] -= np.take_along_axis(stacked, np.abs(stacked - own).argmin(axis=0)[None], axis=0)[0]
    values = 1 + (np.diff(np.sort(stacked, axis=0), axis=0) > noise).sum(axis=0)
    leeway[jumpy] = np.where(values > 2, _MIXED * np.abs(stacked).max(axis=0), 0)
    return np.where(np.abs(error) <= leeway, 0, left), leeway


class RowJumps:
    """Rows that jump as a whole, as a mask does when its box moves by a pixel. Arrays have two axes."""

    def __init__(self, signal: Array, noises: Sequence[Array], multiple: float) -> None:
        self._sizes = np.maximum(_norms(signal), NEGLIGIBLE)
        noise = np.max([np.zeros_like(self._sizes), *map(self._shares, noises)], axis=0)
        self._smooth = multiple * np.maximum(noise, np.median(noise))
        self._furthest = np.zeros_like(noise)

    def see(self, move: Array) -> None:
        self._furthest = np.maximum(self._furthest, self._shares(move))

    def jumped(self, error: Array) -> Array:
        """The rows that are further off than their noise, and no further than they were seen to move."""
        shares, seen = self._shares(error), np.maximum(self._furthest, np.median(self._furthest))
        return np.asarray((shares > self._smooth) & (shares <= _MIXED * seen))

    def _shares(self, error: Array) -> Array:
        return np.asarray(_norms(error) / self._sizes)


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))


def are_ties(ranking: Ranking, scores: Array, reach: Array, expected: Array, actual: Array) -> bool:
    """Whether the positions that were chosen instead have the same scores, give or take their `reach`."""
    axis, shape = ranking.axis, list(scores.shape)
    shape[axis] = -1
    wanted, got = (positions.astype(np.int64).reshape(shape) for positions in (expected, actual))
    repeats = np.diff(np.sort(got, axis), axis=axis) == 0
    if got.min() < 0 or got.max() >= scores.shape[axis] or repeats.any():
        return False
    if not ranking.ordered:
        wanted, got = (
            np.take_along_axis(at, np.take_along_axis(scores, at, axis).argsort(axis), axis)
            for at in (wanted, got)
        )
    best, chosen = (np.take_along_axis(scores, at, axis) for at in (wanted, got))
    allowed = np.maximum(*(np.take_along_axis(reach, at, axis) for at in (wanted, got)))
    return bool(((best == chosen) | (np.abs(best - chosen) <= allowed)).all())
