"""Judge one output in one case."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from farm.records.results import Outcome
from farm.records.spec import VerifyOptions
from farm.workers.graph.facts import GraphFacts, Ranking
from farm.workers.graph.nodes import Array
from farm.workers.verify import rows
from farm.workers.verify.flips import AMPLIFIED, RowJumps, are_ties, without_flips
from farm.workers.verify.formats import TF32
from farm.workers.verify.noise import Draws, scores_name
from farm.workers.verify.tables import Table
from farm.workers.verify.tolerances import Fixed, Measured, Tolerance, peak, rms

_MASKING = -1e4  # a value this low, and at the extreme, stands for minus infinity
_FINITE = 1e30
_FEW = 64  # fewer elements than this say little about an output's noise or size
_DRAWS_FOR_FEW = 4
_LAWLESS = 4  # how much further than its noise an output may stray, once rounding has made chaos of it
_MOSTLY = 0.9  # with a larger share of NaN in the reference, the rest proves little
_SAME_CODES = 1e-4  # an error this small shows that no quantizer chose another code
_CHANGED_ROWS = "some rows that nearly tie came, went or changed places"
_BORROWED = 0.6  # the share of other cases' noise that is granted without a draw


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    detail: str | None = None
    max_abs: float | None = None  # None where no difference could be taken
    scale: float = 0.0  # the reference's root mean square, of which the next four are shares
    error: float | None = None
    noise: float | None = None
    largest_noise: float | None = None
    tolerance: float | None = None
    excess: float = 0.0
    is_chaotic: bool = False


@dataclass(frozen=True)
class Judge:
    """For one case."""

    facts: GraphFacts
    given: VerifyOptions
    precision: str  # for tolerances that are not measured
    draws: Draws | None  # None where the noise cannot be measured
    outputs: int = 1  # of the model
    tables: Sequence[Table] = ()

    def output(
        self,
        name: str,
        expected: Array,
        run: Mapping[str, Array],
        visible: Array | None = None,
        usual: Finding | None = None,
    ) -> Finding:
        """An error well within the `usual` noise of other cases passes without a draw."""
        table, actual = next((own for own in self.tables if name in own.names), None), run[name]
        with np.errstate(all="ignore"):
            if table is None or (pairing := table.pair(run)) is None:
                return _Output(self, name, expected, actual, visible).judge(usual)
            # Where rounding does not explain the changes, each row is held to the one in its place.
            is_reordered = pairing.changes.has_any and table.explains(pairing)
            if is_reordered and not (np.isnan(actual).any() and not np.isnan(expected).any()):
                actual, paired = table.in_order(name, actual, pairing), table.with_partners(name, pairing)
                visible = paired if visible is None else visible & paired
            found = _Output(self, name, expected, actual, visible, table).judge(usual)
            return replace(found, detail=found.detail or _CHANGED_ROWS) if is_reordered else found


class _Output:
    def __init__(
        self,
        judge: Judge,
        name: str,
        expected: Array,
        actual: Array,
        visible: Array | None,
        table: Table | None = None,
    ) -> None:
        self._judge, self._draws, self._name, self._table = judge, judge.draws, name, table
        self._expected, self._actual = expected, actual
        self._is_whole = expected.dtype.kind in "iub"
        self._is_fixed = judge.draws is None or (judge.given.rtol, judge.given.atol) != (None, None)
        self._wide = np.float64 if self._is_whole or expected.dtype == np.float64 else np.float32
        self._fits = actual.shape == expected.shape
        self._is_stepped = bool(self._draws and name in self._draws.model.stepped)
        self._has_rows = self._is_stepped and judge.facts.is_picked(name) and expected.ndim > 0 and not table
        self._is_code = self._is_whole and name in judge.facts.quantized and not self._is_stepped
        wanted = self._numbers(expected)
        self._counted = ~np.isnan(wanted) if visible is None else ~np.isnan(wanted) & visible
        self._is_unanswered = bool(expected.size) and not self._counted.any()
        if self._fits:
            self._counted = self._counted & ~self._are_both_masked(wanted, self._numbers(actual))
        self._signal = np.where(self._counted & (np.abs(wanted) < _FINITE), wanted, 0)

    def judge(self, usual: Finding | None) -> Finding:
        if self._has_new_nan():
            return Finding("mismatch", "it has a NaN that the reference lacks")
        if self._name in self._judge.facts.random:
            if not (self._fits or self._judge.facts.has_sizes_by_chance):
                return self._wrong_shape()
            found = Finding("not-compared", "it depends on a random operator")
            may_be_silent = self._expected.size < _FEW and not self._expected.all()  # as a few coins may be
            return found if may_be_silent and not self._actual.any() else self._unless_unlike(found)
        if self._is_unanswered and self._fits:
            return Finding("not-compared", "the reference gives nothing but NaN for these inputs")
        error = self._difference(self._actual, self._expected) if self._fits else None
        tolerance: Tolerance | None = None
        for tolerance in self._tolerances(usual):
            if error is not None and tolerance.excess(error) <= 1:
                return self._passed(error, tolerance)
        if tolerance is None:
            return Finding(
                "not-compared", "its noise cannot be measured, since any rounding changes its shape"
            )
        if self._is_stepped and (excused := self._excused(error, tolerance)):
            return excused
        if error is None:
            return self._wrong_shape()
        if (
            isinstance(tolerance, Measured)
            and tolerance.is_too_wide
            and tolerance.overall_excess(error) <= _LAWLESS
        ):
            return self._passed(error, tolerance)
        return self._mismatch(error, tolerance)

    def _tolerances(self, usual: Finding | None) -> Iterator[Tolerance]:
        """Each is at least as wide as the one before."""
        draws, given = self._draws, self._judge.given
        if self._is_whole and (self._is_fixed or not self._is_code):
            yield Fixed(0, int(self._is_code and self._expected.itemsize == 1), self._signal)
            return
        if self._is_fixed or draws is None:
            yield Fixed.of(given, self._judge.precision, self._signal)
            return
        held_in = draws.model.held_in(self._name)
        if usual and usual.noise and usual.largest_noise and self._signal.size >= _FEW:
            scale = rms(self._signal) * _BORROWED
            yield Measured(self._signal, held_in, usual.noise * scale, usual.largest_noise * scale)
        # A code may always round the other way.
        least = 0.25 if self._is_code and self._expected.itemsize == 1 else 0
        tolerance = Measured(self._signal, held_in, least / 2, least, outputs=self._judge.outputs)
        waiting = _DRAWS_FOR_FEW if self._signal.size < _FEW else 1
        for noise in self._noises(draws):
            tolerance.add(np.nan_to_num(noise, nan=0, posinf=0, neginf=0))
            if len(tolerance.draws) >= waiting:
                yield tolerance
        if 0 < len(tolerance.draws) < waiting:
            yield tolerance
        if not tolerance.draws:
            # If a draw with no rounding fails too, or has not the framework's shape, rounding is no excuse.
            unrounded = (draws.draw(0, 0.0) or {}).get(self._name)
            if unrounded is None or unrounded.shape != self._expected.shape:
                yield Fixed.of(given, self._judge.precision, self._signal)

    def _noises(self, draws: Draws) -> Iterator[Array]:
        """Draws of the error that rounding makes, less its flips."""
        exact = self._exact(draws)
        if exact is None or exact.shape != self._expected.shape:
            return
        strength = draws.model.faint(self._name) if self._has_rows or self._table else 1.0
        if self._has_rows:
            reach = draws.model.loose_reach(self._name) * peak(self._signal)
            for [drawn] in draws.of(self._name, (strength,)):
                if found := self._best_alignment(exact, drawn, reach):
                    yield np.where(self._counted, found[1].error, 0) / strength
            return
        # Of two opposite errors only one crosses a threshold, so the smaller effect is that of the other.
        strengths = (strength, -strength) if self._is_stepped else (strength,)
        for pair in (self._table or draws).of(self._name, strengths):
            if errors := [np.abs(self._difference(one, exact)) for one in pair if one.shape == exact.shape]:
                yield np.asarray(np.min(errors, axis=0) if len(errors) > 1 else errors[0]) / strength

    def _exact(self, draws: Draws) -> Array | None:
        """A table puts its draws in the order of what is expected, which may be a framework's own answer."""
        return self._expected if self._table else draws.exact(self._name)

    def _excused(self, error: Array | None, tolerance: Tolerance) -> Finding | None:
        draws, name = self._draws, self._name
        if draws is None or (exact := self._exact(draws)) is None:
            return None
        if error is not None and (ranking := self._judge.facts.ranking_behind(name)):
            if not self._are_ties(draws, ranking):
                return None
            return replace(self._passed(error * 0, tolerance), detail="it breaks some ties in another way")
        if error is not None and (jumped := self._with_row_jumps(error, tolerance)):
            return jumped
        flipped = "some elements fell across a threshold that they lie within the noise of"
        noise = 3 * tolerance.norm if isinstance(tolerance, Measured) else float(np.mean(tolerance.reach))
        jumps: list[Array] = []
        others: list[Array] = []
        for drawn in (self._table or draws).of(name, (AMPLIFIED, -AMPLIFIED)):
            others += drawn
            moves = [
                self._difference(one, exact)
                for one in drawn
                if one.shape == exact.shape == self._expected.shape
            ]
            # In the sum of two opposite draws the smooth parts cancel, and the jumps are left.
            jumps += [moves[0] + moves[1]] if len(moves) == 2 and not self._is_whole else moves
            if error is not None and jumps and not (self._has_rows and self._is_whole):
                left, leeway = without_flips(error, jumps, noise * (not self._is_whole))
                is_vague = rms(leeway) > rms(self._signal) / 2
                if tolerance.excess(left) <= 1 and not (is_vague and self._has_rows):
                    found = replace(self._passed(left, tolerance), detail=flipped)
                    return self._chaotic(found, "roundings flip too much of it") if is_vague else found
        if self._has_rows and (left_over := self._without_row_changes(exact, others, tolerance)) is not None:
            return replace(self._passed(left_over, tolerance), detail=_CHANGED_ROWS)
        return None

    def _with_row_jumps(self, error: Array, tolerance: Tolerance) -> Finding | None:
        """Enough rows must be left that are right with no such excuse."""
        table, name = self._table, self._name
        if table is None or not table.is_wide(name) or (self._is_fixed and not self._is_whole):
            return None
        noises, multiple = (
            (tolerance.draws, tolerance.multiple) if isinstance(tolerance, Measured) else ([], 1)
        )
        jumps = RowJumps(table.by_row(self._signal), [*map(table.by_row, noises)], multiple)
        most = _MOSTLY * np.count_nonzero(table.by_row(self._counted).any(axis=1))

        def moves(*strengths: float) -> Iterator[Array]:
            drawn = (one for pair in table.of(name, strengths) for one in pair)
            return (table.by_row(self._difference(one, self._expected)) for one in drawn)

        for move in moves(AMPLIFIED, -AMPLIFIED):
            jumps.see(move)
            jumped = jumps.jumped(table.by_row(error))
            left = np.where(jumped[:, None], 0, table.by_row(error)).reshape(error.shape)
            if tolerance.excess(left) > 1:
                continue
            found = replace(self._passed(left, tolerance), detail="some rows jumped, as they do when rounded")
            if jumped.sum() <= most:
                return found
            is_usual = any(jumps.jumped(own).sum() > most for own in islice(moves(1.0), 2))
            return self._chaotic(found, "roundings flip too much of it") if is_usual else None
        return None

    def _without_row_changes(self, exact: Array, others: list[Array], tolerance: Tolerance) -> Array | None:
        reach, wanted, got = (
            float(np.max(tolerance.reach, initial=0)),
            self._numbers(self._expected),
            self._numbers(self._actual),
        )
        for layout in rows.layouts(wanted, got):
            found = rows.align(wanted, got, layout, reach)
            if found and tolerance.excess(found.error) <= 1:
                loose = (
                    max(
                        reach,
                        self._is_fixed * TF32.unit * AMPLIFIED * peak(self._signal) * (not self._is_whole),
                    )
                    * 1.5
                )
                seen = (
                    rows.align(self._numbers(exact), self._numbers(one), layout, loose)
                    for one in others
                    if one.ndim == exact.ndim
                )
                if found.is_within([one for one in seen if one], loose):
                    return found.error
        return None

    def _best_alignment(
        self, exact: Array, drawn: Array, reach: float
    ) -> tuple[float, rows.Alignment] | None:
        wanted, got, best = self._numbers(exact), self._numbers(drawn), None
        for layout in rows.layouts(wanted, got):
            if found := rows.align(wanted, got, layout, reach):
                lost = found.dropped.size / (exact.size or 1)
                best = (lost, found) if best is None or lost < best[0] else best
                if lost < 0.1:
                    break
        return best if best and best[0] <= 0.5 else None

    def _are_ties(self, draws: Draws, ranking: Ranking) -> bool:
        if (exact := draws.exact(scores_name(ranking))) is None:
            return False
        scores = np.clip(exact.astype(np.float64), -_FINITE, _FINITE)
        signal = np.where(scores > 1e5 * _MASKING, scores, 0)
        reach = np.zeros_like(scores)
        if self._is_fixed and exact.dtype.kind not in "iub":
            reach = Fixed.of(self._judge.given, self._judge.precision, signal).reach
        tolerance = Measured(signal, draws.model.held_in(ranking.positions))
        for [drawn] in draws.of(scores_name(ranking)):
            if drawn.shape == scores.shape and exact.dtype.kind not in "iub":
                tolerance.add(
                    noise := np.abs(
                        np.nan_to_num(np.where(signal == scores, drawn - scores, 0), posinf=0, neginf=0)
                    )
                )
                relative = np.abs(signal) * tolerance.norm / (tolerance.scale or 1)
                reach = np.maximum(reach, AMPLIFIED * np.maximum(noise, relative))
            if are_ties(ranking, scores, reach, self._expected, self._actual):
                return True
        return False

    def _passed(self, error: Array, tolerance: Tolerance) -> Finding:
        found = self._figures("passed", error, tolerance)
        is_quantized = self._draws and self._draws.model.is_quantized(self._name)
        has_same_codes = is_quantized and peak(error) < _SAME_CODES * found.scale
        if isinstance(tolerance, Measured) and tolerance.is_too_wide and not has_same_codes:
            return self._chaotic(found, f"rounding alone moves it by {found.noise:.2g} of its norm")
        if np.count_nonzero(np.isnan(self._expected)) > _MOSTLY * self._expected.size:
            return Finding("not-compared", "the reference gives little but NaN for these inputs")
        return found

    def _chaotic(self, found: Finding, why: str) -> Finding:
        detail = f"it is too sensitive to compare: {why}"
        return self._unless_unlike(replace(found, outcome="not-compared", detail=detail, is_chaotic=True))

    def _unless_unlike(self, found: Finding) -> Finding:
        """Whatever decides an output's values, it does not make it silent or many times as loud."""
        if self._draws is None or self._is_whole or not self._actual.size:
            return found
        own, sizes = rms(self._numbers(self._actual)), [rms(np.nan_to_num(self._numbers(self._expected)))]
        factor = _LAWLESS if min(self._actual.size, self._expected.size) >= _FEW else np.inf
        drawn = self._draws.of(self._name)
        while not (
            min(sizes) / factor <= own <= max(sizes) * factor
            if own
            else min(sizes) < max(sizes) / 100 or not min(sizes)
        ):
            if (more := next(drawn, None)) is None:
                detail = f"its values are about {own:.3g}, and the reference's about {sizes[0]:.3g}"
                return replace(found, outcome="mismatch", detail=detail, is_chaotic=False, excess=np.inf)
            sizes.append(rms(np.nan_to_num(self._numbers(more[0]))))
        return found

    def _wrong_shape(self) -> Finding:
        detail = f"its shape is {list(self._actual.shape)}, and should be {list(self._expected.shape)}"
        return Finding("mismatch", detail)

    def _mismatch(self, error: Array, tolerance: Tolerance) -> Finding:
        if peak(error) >= _FINITE / 2:
            return Finding("mismatch", "it is infinite where the reference is not, or the reverse")
        found = self._figures("mismatch", error, tolerance)
        sizes = f"by up to {found.max_abs:.3g} where values are about {found.scale:.3g}"
        if isinstance(tolerance, Measured):
            share = (
                f"{found.error:.2g} of its norm, and rounding explains {found.noise:.2g}"
                if found.scale
                else ""
            )
            return replace(found, detail=f"it differs {sizes}" + (f"; that is {share}" if share else ""))
        outside = int((np.abs(error) > tolerance.reach).sum())
        return replace(found, detail=f"{outside:,} of {error.size:,} elements differ, {sizes}")

    def _figures(self, outcome: Outcome, error: Array, tolerance: Tolerance) -> Finding:
        scale = rms(self._signal)
        found = Finding(
            outcome, None, peak(error), scale, rms(error) / (scale or 1), excess=tolerance.excess(error)
        )
        if not isinstance(tolerance, Measured):
            return found
        noise = tolerance.norm / (scale or 1)
        largest = tolerance.largest / scale if scale and tolerance.draws else None
        return replace(found, noise=noise, largest_noise=largest, tolerance=tolerance.multiple * noise)

    def _has_new_nan(self) -> bool:
        if self._is_whole or not (nans := np.isnan(self._actual)).any():
            return False
        if self._fits and self._name not in self._judge.facts.random:
            return bool((nans & ~np.isnan(self._expected) & (self._counted | np.isinf(self._expected))).any())
        return not np.isnan(self._expected).any()

    def _are_both_masked(self, wanted: Array, got: Array) -> Array:
        """Equal infinities; and masked scores, whose "lowest number" depends on the precision."""
        masked = (np.abs(wanted) >= _FINITE) & (wanted == got)
        lowest = float(np.nanmin(wanted, initial=0))
        if self._is_whole or lowest > 0.99 * _MASKING:
            return np.asarray(masked)
        is_lowest = wanted <= 0.99 * lowest
        if lowest <= 1e5 * _MASKING:
            masked |= is_lowest & (got <= _MASKING)
        elif not self._is_fixed and 0 < peak(np.nan_to_num(wanted[~is_lowest])) < -lowest / 10:
            masked |= is_lowest & (np.abs(got - wanted) <= -lowest / 100)
        return np.asarray(masked)

    def _difference(self, first: Array, second: Array) -> Array:
        difference = self._numbers(first) - self._numbers(second)
        if self._is_whole:  # float64 cannot tell the largest integers apart
            difference = np.where((first != second) & (difference == 0), 1, difference)
        return np.where(self._counted, difference, 0)

    def _numbers(self, array: Array) -> Array:
        return np.asarray(np.clip(array.astype(self._wide, copy=False), -_FINITE, _FINITE))
