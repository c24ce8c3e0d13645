"""Outputs that are the columns of one table, as a detector's boxes, scores, labels and masks are.

Labels alone cannot say which rows changed places, and a shifted column would pass for that. So the rows are
paired once, by all narrow columns together, and each output is then compared row by row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from farm.records.spec import VerifyOptions
from farm.workers.graph.facts import GraphFacts, Shape
from farm.workers.graph.nodes import Array
from farm.workers.verify.flips import AMPLIFIED
from farm.workers.verify.formats import FINITE, NEGLIGIBLE
from farm.workers.verify.noise import Draws
from farm.workers.verify.rows import Alignment
from farm.workers.verify.tolerances import peak, rms

Arrays = Mapping[str, Array]

_MOST_ROWS = 2048  # of one batch item, since each is held against each
_MOST_WIDTH = 64  # of an output that helps to pair the rows
_REACH = 1.5 * AMPLIFIED  # of the largest noise, so that amplified draws still pair
_LIKE = 3
_VAGUE = 1 / 4  # of a column's peak: with a longer reach, it cannot tell the rows apart
_WIDENINGS = (1, 4, 16)  # of the search for a faint draw's rows, since some models magnify their rounding


@dataclass(frozen=True)
class Pairing:
    """Of other rows with the expected ones."""

    partners: Array  # for each expected row, its place among the others, or -1
    changes: Alignment
    distance: float  # between partners, in units of the reach


class Table:
    """In one case."""

    def __init__(
        self, names: Sequence[str], rows: Shape, expected: Arrays, draws: Draws, given: VerifyOptions
    ) -> None:
        """`rows` is the start of every column's shape: any batch, and then the number of rows."""
        self.names, self._rows = names, rows
        self._expected, self._draws, self._given = expected, draws, given
        self._keys = [name for name in names if self._width(name) <= _MOST_WIDTH]
        self._floats = [name for name in self._keys if expected[name].dtype.kind not in "iub"]
        self._peaks = {name: peak(_numbers(expected[name])) for name in self._keys}
        self._pairings: dict[tuple[int, float], Pairing | None] = {}

    def pair(self, arrays: Arrays) -> Pairing | None:
        """None if they are no such table, or if even the faintest rounding changes most of it."""
        return self._pair(arrays, self._reach) if self._reach else None

    def in_order(self, name: str, array: Array, pairing: Pairing) -> Array:
        """A column with its rows in the expected order. A row without a partner is as expected."""
        expected, partners = self._expected[name], pairing.partners
        ordered = expected.astype(np.result_type(expected, array)).reshape(len(partners), -1)
        ordered[partners >= 0] = array.reshape(-1, ordered.shape[1])[partners[partners >= 0]]
        return ordered.reshape(expected.shape)

    def of(self, name: str, strengths: Sequence[float] = (1.0,)) -> Iterator[list[Array]]:
        """As `Draws.of`, with the rows in the expected order."""
        for drawn in self._paired(strengths):
            yield [self.in_order(name, arrays[name], pairing) for arrays, pairing in drawn]

    def explains(self, pairing: Pairing) -> bool:
        """Whether rows came, went and moved only as they do under amplified noise."""
        seen: list[Alignment] = []
        drawn, limit = self._paired((AMPLIFIED, -AMPLIFIED)), 0.0
        while not pairing.changes.is_within(seen, 1):
            if (more := next(drawn, None)) is None:
                return False
            # A draw that truncates may be far coarser than the first, and excuses no candidate that is not.
            limit = limit or _LIKE * max(more[0][1].distance, AMPLIFIED * pairing.distance)
            seen += [own.changes for _, own in more if own.distance <= limit]
        return True

    def is_wide(self, name: str) -> bool:
        return name not in self._keys

    def by_row(self, array: Array) -> Array:
        return array.reshape(math.prod(self._rows), -1)

    def with_partners(self, name: str, pairing: Pairing) -> Array:
        """Which of a column's elements are in rows that have one."""
        return np.repeat(pairing.partners >= 0, self._width(name)).reshape(self._expected[name].shape)

    @property
    def is_vague(self) -> bool:
        """Whether rounding moves the rows so far that some will get the wrong partner."""
        reach = self._reach
        return bool(reach and all(reach[name] > _VAGUE * self._peaks[name] for name in self._floats))

    @cached_property
    def faint(self) -> float:
        return self._draws.model.faint(self._keys[0])

    @cached_property
    def _reach(self) -> dict[str, float] | None:
        """How far the values of one row may differ, for each output."""
        return next(filter(None, map(self._measured_reach, _WIDENINGS)), None)

    def _measured_reach(self, widening: float) -> dict[str, float] | None:
        model, peaks, largest = self._draws.model, self._peaks, dict.fromkeys(self._keys, 0.0)
        units = {name: model.coarsest(name).unit * own for name, own in peaks.items()}
        loose = self._at_least({n: widening * model.loose_reach(n) * own for n, own in peaks.items()})
        # Of two opposite errors only one crosses a threshold. Draws take turns to round and to truncate.
        for number in range(2):
            errors: dict[str, list[Array]] = {name: [] for name in largest}
            for strength in (self.faint, -self.faint):
                arrays = self._draws.draw(number, strength) or {}
                if not (pairing := self._pair(arrays, loose)) or 2 * (pairing.partners < 0).mean() > 1:
                    return None
                for name, own in errors.items():
                    ordered = self.in_order(name, arrays[name], pairing)
                    own.append(np.abs(_numbers(ordered) - _numbers(self._expected[name])))
            largest = {name: max(largest[name], peak(np.minimum(*errors[name]))) for name in largest}
        return self._at_least({n: _REACH * max(largest[n] / self.faint, units[n]) for n in largest})

    def _at_least(self, reach: dict[str, float]) -> dict[str, float]:
        """Integers may be rounded coordinates, and the user's own tolerances may be wider than the noise."""
        atol, rtol = self._given.atol or 0, self._given.rtol or 0
        return {
            name: max(own, atol + rtol * self._peaks[name], NEGLIGIBLE) if name in self._floats else 1
            for name, own in reach.items()
        }

    def _paired(self, strengths: Sequence[float]) -> Iterator[list[tuple[Arrays, Pairing]]]:
        for number in self._draws.numbers(strengths):
            found: list[tuple[Arrays, Pairing]] = []
            for strength in strengths:
                arrays = self._draws.draw(number, strength) or {}
                if (number, strength) not in self._pairings:
                    self._pairings[number, strength] = self.pair(arrays)
                if pairing := self._pairings[number, strength]:
                    found.append((arrays, pairing))
            if found:
                yield found

    def _pair(self, arrays: Arrays, reach: Mapping[str, float]) -> Pairing | None:
        axis = len(self._rows) - 1
        shapes = [(np.shape(arrays.get(name, 0)), self._expected[name].shape) for name in self.names]
        if any(len(own) != len(right) or _but(own, axis) != _but(right, axis) for own, right in shapes):
            return None
        count, *others = {own[axis] for own, _ in shapes}
        if others or count > 2 * _MOST_ROWS:
            return None
        wanted, got = self._scaled(self._expected, reach, self._rows[-1]), self._scaled(arrays, reach, count)
        places = np.stack([_nearest(*item) for item in zip(wanted, got, strict=True)])
        paired = places >= 0
        partners = np.where(paired, places + count * np.arange(len(places))[:, None], -1).ravel()
        flat = got.reshape(-1, got.shape[-1])
        added = np.delete(flat, partners[partners >= 0], axis=0)
        moved = rms((places - np.arange(self._rows[-1]))[paired])
        distance = rms(wanted[paired] - flat[partners[partners >= 0]])
        return Pairing(partners, Alignment(np.empty(0), wanted[~paired], added, moved), distance)

    def _scaled(self, arrays: Arrays, reach: Mapping[str, float], count: int) -> Array:
        """Batch items by rows by columns, in units of the reach. The last column tells the items apart."""
        items = math.prod(self._rows[:-1])
        columns = [_numbers(arrays[n]).reshape(items, count, self._width(n)) / reach[n] for n in self._keys]
        return np.dstack([*columns, np.broadcast_to(2.0 * np.arange(items)[:, None], (items, count))])

    def _width(self, name: str) -> int:
        return math.prod(self._expected[name].shape[len(self._rows) :])


def find_tables(facts: GraphFacts, expected: Arrays, draws: Draws, given: VerifyOptions) -> list[Table]:
    """A table's outputs were picked by the same nodes. A wide one, such as masks, may follow further ones."""
    picked = [
        name
        for name, array in expected.items()
        if name in draws.model.stepped and facts.is_picked(name) and array.ndim and array.size
        if name not in facts.random and not facts.ranking_behind(name)
    ]
    pickers = {name: facts.pickers_behind(name) for name in picked} if len(picked) > 1 else {}
    tables: list[Table] = []
    for own in sorted(set(pickers.values()), key=len):
        free = [name for name in pickers if not any(name in table.names for table in tables)]
        shapes = {name: expected[name].shape for name in free if pickers[name] >= own}
        alike = {name: shape for name, shape in shapes.items() if pickers[name] == own}
        # Scores and labels have one number for each row, so their shape is that of the rows.
        starts = [_without_last_ones(shape) for shape in alike.values()]
        for rows in sorted(starts, key=lambda rows: (-rows[-1], len(rows))):
            widths = {n: math.prod(s[len(rows) :]) for n, s in shapes.items() if s[: len(rows)] == rows}
            names = [name for name, width in widths.items() if name in alike or width > _MOST_WIDTH]
            has_key = any(widths[n] <= _MOST_WIDTH and expected[n].dtype.kind not in "iub" for n in names)
            if len(names) > 1 and has_key and 1 < rows[-1] <= _MOST_ROWS:
                tables.append(Table(names, rows, expected, draws, given))
                break
    return tables


def _nearest(wanted: Array, got: Array) -> Array:
    """For each wanted row the place of its partner, or -1. The nearest pair first, and none beyond 1."""
    distances = np.zeros((len(wanted), len(got)))
    for first, second in zip(wanted.T, got.T, strict=True):
        np.maximum(distances, np.abs(first[:, None] - second), out=distances)
    places = np.full(len(wanted), -1)
    # Most rows stay where they are, and so do the many equal ones that pad a list.
    least = np.minimum(*(distances.min(axis, initial=1)[: min(distances.shape)] for axis in (0, 1)))
    staying = np.flatnonzero(distances.diagonal() <= least)
    places[staying], distances[staying], distances[:, staying] = staying, np.inf, np.inf
    rows, others = np.nonzero(distances <= 1)
    order, taken = np.lexsort((np.abs(rows - others), distances[rows, others])), set[int]()
    for row, other in zip(rows[order].tolist(), others[order].tolist(), strict=True):
        if places[row] < 0 and other not in taken:
            places[row] = other
            taken.add(other)
    return places


def _numbers(array: Array) -> Array:
    """What is not finite is judged later, once it has a partner."""
    numbers = array.astype(np.float64)
    return np.where(np.abs(numbers) < FINITE, numbers, 0)


def _but(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _without_last_ones(shape: Shape) -> Shape:
    return _without_last_ones(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape
