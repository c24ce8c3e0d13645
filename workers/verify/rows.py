"""Outputs whose rows were picked by the data, so that a flip adds one, drops one, or changes their order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from farm.workers.graph.nodes import Array

Layout = Callable[[Array], Array]

_MOST_ODD_ROWS = 4000
_LOOK_AHEAD = 256
_MOST_SOUGHT = 1 << 26  # rows that left their place, times those that may be their partners
_WIDE = 64
_UNSEEN = 1 / 6  # of the rows that came or went: where many do, a few draws cannot show them all
_IN_STEP = 3  # rows that must match after a gap


@dataclass(frozen=True)
class Alignment:
    error: Array  # in the shape of the expected output: of each row against its partner, or 0 without one
    dropped: Array  # the rows without a partner
    added: Array
    moved: float  # how far rows went out of their order

    @property
    def has_any(self) -> bool:
        return bool(len(self.dropped) or len(self.added) or self.moved)

    def is_within(self, others: list["Alignment"], reach: float) -> bool:
        """Whether the changes were seen in the others."""
        if not others:
            return not self.has_any
        if len(self.dropped) != len(self.added) and all(len(o.dropped) == len(o.added) for o in others):
            return False  # as in a top k, where another row always takes the place of one that goes
        for own, seen in (
            (self.dropped, [o.dropped for o in others]),
            (self.added, [o.added for o in others]),
        ):
            if len(own) > 2 * max(map(len, seen)):
                return False
            pool = np.concatenate(seen)
            if sum(not _near(row, pool, reach).any() for row in own) > _UNSEEN * len(own):
                return False
        return self.moved <= 2 * max(other.moved for other in others)


def layouts(expected: Array, actual: Array) -> Iterator[Layout]:
    """The ways to see both as tables: with the rows along one axis, or with the leading axes run together."""
    if expected.ndim != actual.ndim:
        return
    differing = {axis for axis in range(expected.ndim) if expected.shape[axis] != actual.shape[axis]}
    for axis in sorted(range(expected.ndim), key=lambda axis: -expected.shape[axis]):
        if differing <= {axis}:
            yield _along(axis)
    for leading in range(2, expected.ndim + 1):
        if max(differing, default=0) < leading:
            yield _together(leading)


def align(expected: Array, actual: Array, layout: Layout, reach: float) -> Alignment | None:
    """Pair the rows off. None if too many have no partner."""
    places = layout(np.arange(expected.size).reshape(expected.shape))
    wanted, got = layout(expected), layout(actual)
    if wanted.shape[1] != got.shape[1] or (partners := _in_order(wanted, got, reach)) is None:
        return None
    free, moved = np.setdiff1d(np.arange(len(got)), partners), 0
    if np.count_nonzero(partners < 0) * len(free) > _MOST_SOUGHT:
        return None
    for row in np.flatnonzero(partners < 0):
        if (near := free[_near(wanted[row], got[free], reach)]).size:
            partners[row] = near[np.abs(near - row).argmin()]
            free, moved = free[free != partners[row]], max(moved, 1, abs(int(partners[row] - row)))
    error, paired = np.zeros(expected.size, wanted.dtype), partners >= 0
    error[places[paired]] = got[partners[paired]] - wanted[paired]
    return Alignment(error.reshape(expected.shape), wanted[~paired], got[free], moved)


def _in_order(wanted: Array, got: Array, reach: float) -> Array | None:
    """For each wanted row, the place of its partner in a walk down both tables, or -1."""

    def matching(first: int, second: int, most: int) -> int:
        count = min(most, len(wanted) - first, len(got) - second)
        if count <= 0:
            return 0
        agree = _near(wanted[first : first + count], got[second : second + count], reach)
        return count if agree.all() else int(agree.argmin())

    def is_in_step(first: int, second: int) -> bool:
        left = min(_IN_STEP, len(wanted) - first, len(got) - second)
        return left > 0 and matching(first, second, left) == left

    partners, first, second, odd = np.full(len(wanted), -1), 0, 0, 0
    step = max(1, min(1024, (1 << 16) // (wanted.shape[1] or 1)))
    while first < len(wanted) and second < len(got):
        if count := matching(first, second, step):
            partners[first : first + count] = np.arange(second, second + count)
            first, second = first + count, second + count
            continue
        drops = np.flatnonzero(_near(got[second], wanted[first : first + _LOOK_AHEAD], reach))
        additions = np.flatnonzero(_near(wanted[first], got[second : second + _LOOK_AHEAD], reach))
        gaps = sorted(
            [*((int(n), 0) for n in drops[:8]), (1, 1), *((0, int(n)) for n in additions[:8])], key=max
        )
        nearest = next((gap for gap in gaps if 0 in gap and max(gap) <= _IN_STEP), (1, 1))
        gap = next((gap for gap in gaps if is_in_step(first + gap[0], second + gap[1])), nearest)
        first, second, odd = first + gap[0], second + gap[1], odd + max(gap)
        if odd > _MOST_ODD_ROWS:
            return None
    return partners


def _near(row: Array, rows: Array, reach: float) -> Array:
    if row.ndim == 1 and row.size > _WIDE:  # one element rules most rows out
        telling = np.abs(row).argmax()
        near = np.asarray(np.abs(rows[:, telling] - row[telling]) <= reach)
        near[near] = (np.abs(rows[near] - row) <= reach).all(axis=-1)
        return near
    return np.asarray((np.abs(rows - row) <= reach).all(axis=-1))


def _along(axis: int) -> Layout:
    return lambda array: _together(1)(np.moveaxis(array, axis, 0))


def _together(leading: int) -> Layout:
    return lambda array: array.reshape(math.prod(array.shape[:leading]), math.prod(array.shape[leading:]))
