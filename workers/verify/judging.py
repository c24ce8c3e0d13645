"""Judge one output in one case."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from farm.records.spec import VerifyOptions
from farm.workers.graph.facts import GraphFacts
from farm.workers.graph.nodes import Array
from farm.workers.verify import rows
from farm.workers.verify.excuses import CHANGED_ROWS, excused
from farm.workers.verify.noise import Draws
from farm.workers.verify.outputs import FEW, LAWLESS, Finding, Output
from farm.workers.verify.tables import Pairing, Table
from farm.workers.verify.tolerances import Fixed, Measured, Tolerance, peak, rms

_DRAWS_FOR_FEW = 4
_BORROWED = 0.6  # the share of other cases' noise that is granted without a draw


@dataclass(frozen=True)
class Judge:
    """For one run of one case."""

    facts: GraphFacts
    given: VerifyOptions
    precision: str  # for tolerances that are not measured
    draws: Draws | None  # None where the noise cannot be measured
    run: Mapping[str, Array]
    outputs: int = 1  # of the model
    tables: Sequence[Table] = ()

    def output(
        self, name: str, expected: Array, visible: Array | None = None, usual: Finding | None = None
    ) -> Finding:
        """An error well within the `usual` noise of other cases passes without a draw."""
        actual = self.run[name]
        compared = partial(Output, self.facts, self.given, self.precision, self.draws, name, expected)
        with np.errstate(all="ignore"):
            if name not in self._paired:
                return self._judge(compared(actual, visible), usual)
            table, pairing, is_reordered = self._paired[name]
            if is_reordered and not (np.isnan(actual).any() and not np.isnan(expected).any()):
                actual, paired = table.in_order(name, actual, pairing), table.with_partners(name, pairing)
                visible = paired if visible is None else visible & paired
            found = self._judge(compared(actual, visible, table), usual)
            return replace(found, detail=found.detail or CHANGED_ROWS) if is_reordered else found

    @cached_property
    def _paired(self) -> dict[str, tuple[Table, Pairing, bool]]:
        """For each column: its table, the run's pairing, and whether its rows go in the expected order."""
        paired: dict[str, tuple[Table, Pairing, bool]] = {}
        for table in self.tables:
            if pairing := table.pair(self.run):
                # Where rounding does not explain the changes, each row is held to the one in its place.
                is_reordered = pairing.changes.has_any and table.explains(pairing)
                paired |= dict.fromkeys(table.names, (table, pairing, is_reordered))
        return paired

    def _judge(self, output: Output, usual: Finding | None) -> Finding:
        if output.has_new_nan():
            return Finding("mismatch", "it has a NaN that the reference lacks")
        if output.name in output.facts.random:
            if not (output.fits or output.facts.has_sizes_by_chance):
                return output.wrong_shape()
            found = Finding("not-compared", "it depends on a random operator")
            may_be_silent = output.expected.size < FEW and not output.expected.all()  # as a few coins may be
            return found if may_be_silent and not output.actual.any() else output.unless_unlike(found)
        if output.is_unanswered and output.fits:
            return Finding("not-compared", "the reference gives nothing but NaN for these inputs")
        error = output.difference(output.actual, output.expected) if output.fits else None
        tolerance: Tolerance | None = None
        for tolerance in self._tolerances(output, usual):
            if error is not None and tolerance.excess(error) <= 1:
                return output.passed(error, tolerance)
        if tolerance is None:
            return Finding(
                "not-compared", "its noise cannot be measured, since any rounding changes its shape"
            )
        if output.is_stepped and (flipped := excused(output, error, tolerance)):
            return flipped
        if error is None:
            return output.wrong_shape()
        if isinstance(tolerance, Measured):
            excess = tolerance.overall_excess(error)
            if tolerance.is_too_wide and excess <= LAWLESS:
                return output.passed(error, tolerance)
            if excess <= 1 and output.table and output.table.is_vague:
                found = output.passed(error, tolerance)
                return output.chaotic(found, "rounding moves its rows too far to pair them all")
        return output.mismatch(error, tolerance)

    def _tolerances(self, output: Output, usual: Finding | None) -> Iterator[Tolerance]:
        """Each is at least as wide as the one before."""
        draws, given = output.draws, output.given
        if output.is_whole and (output.is_fixed or not output.is_code):
            yield Fixed(0, int(output.is_code and output.expected.itemsize == 1), output.signal)
            return
        if output.is_fixed or draws is None:
            yield Fixed.of(given, self.precision, output.signal)
            return
        held_in = draws.model.held_in(output.name)
        if usual and usual.noise and usual.largest_noise and output.signal.size >= FEW:
            scale = rms(output.signal) * _BORROWED
            yield Measured(output.signal, held_in, usual.noise * scale, usual.largest_noise * scale)
        # A code may always round the other way.
        least = 0.25 if output.is_code and output.expected.itemsize == 1 else 0
        tolerance = Measured(output.signal, held_in, least / 2, least, outputs=self.outputs)
        waiting = _DRAWS_FOR_FEW if output.signal.size < FEW else 1
        for noise in _noises(output, draws):
            tolerance.add(np.nan_to_num(noise, nan=0, posinf=0, neginf=0))
            if len(tolerance.draws) >= waiting:
                yield tolerance
        if 0 < len(tolerance.draws) < waiting:
            yield tolerance
        if not tolerance.draws:
            # If a draw with no rounding fails too, or has not the framework's shape, rounding is no excuse.
            unrounded = (draws.draw(0, 0.0) or {}).get(output.name)
            if unrounded is None or unrounded.shape != output.expected.shape:
                yield Fixed.of(given, self.precision, output.signal)


def _noises(output: Output, draws: Draws) -> Iterator[Array]:
    """Draws of the error that rounding makes, less its flips."""
    exact = output.exact(draws)
    if exact is None or exact.shape != output.expected.shape:
        return
    strength = draws.model.faint(output.name) if output.has_rows or output.table else 1.0
    if output.has_rows:
        reach = draws.model.loose_reach(output.name) * peak(output.signal)
        for [drawn] in draws.of(output.name, (strength,)):
            if found := _best_alignment(output, exact, drawn, reach):
                yield np.where(output.counted, found[1].error, 0) / strength
        return
    # Of two opposite errors only one crosses a threshold, so the smaller effect is that of the other.
    strengths = (strength, -strength) if output.is_stepped else (strength,)
    for pair in (output.table or draws).of(output.name, strengths):
        if errors := [np.abs(output.difference(one, exact)) for one in pair if one.shape == exact.shape]:
            yield np.asarray(np.min(errors, axis=0) if len(errors) > 1 else errors[0]) / strength


def _best_alignment(
    output: Output, exact: Array, drawn: Array, reach: float
) -> tuple[float, rows.Alignment] | None:
    wanted, got, best = output.numbers(exact), output.numbers(drawn), None
    for layout in rows.layouts(wanted, got):
        if found := rows.align(wanted, got, layout, reach):
            lost = found.dropped.size / (exact.size or 1)
            best = (lost, found) if best is None or lost < best[0] else best
            if lost < 0.1:
                break
    return best if best and best[0] <= 0.5 else None
