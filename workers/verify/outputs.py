"""One output beside the reference's: which elements count, how they differ, and the words for that."""

from dataclasses import dataclass, replace

import numpy as np

from farm.records.results import Outcome
from farm.records.spec import VerifyOptions
from farm.workers.graph.facts import GraphFacts
from farm.workers.graph.nodes import Array
from farm.workers.verify.formats import FINITE
from farm.workers.verify.noise import Draws
from farm.workers.verify.tables import Table
from farm.workers.verify.tolerances import Measured, Tolerance, peak, rms

MASKING = -1e4  # a value this low, and at the extreme, stands for minus infinity
FEW = 64  # fewer elements than this say little about an output's noise or size
LAWLESS = 4  # how much further than its noise an output may stray, once rounding has made chaos of it
MOSTLY = 0.9  # with a larger share of NaN in the reference, the rest proves little
_SAME_CODES = 1e-4  # an error this small shows that no quantizer chose another code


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


class Output:
    def __init__(
        self,
        facts: GraphFacts,
        given: VerifyOptions,
        precision: str,
        draws: Draws | None,
        name: str,
        expected: Array,
        actual: Array,
        visible: Array | None,
        table: Table | None = None,
    ) -> None:
        self.facts, self.given, self.precision = facts, given, precision
        self.draws, self.name, self.table = draws, name, table
        self.expected, self.actual = expected, actual
        self.is_whole = expected.dtype.kind in "iub"
        self.is_fixed = draws is None or (given.rtol, given.atol) != (None, None)
        self._wide = np.float64 if self.is_whole or expected.dtype == np.float64 else np.float32
        self.fits = actual.shape == expected.shape
        self.is_stepped = bool(self.draws and name in self.draws.model.stepped)
        self.has_rows = self.is_stepped and facts.is_picked(name) and expected.ndim > 0 and not table
        self.is_code = self.is_whole and name in facts.quantized and not self.is_stepped
        wanted = self.numbers(expected)
        self.counted = ~np.isnan(wanted) if visible is None else ~np.isnan(wanted) & visible
        self.is_unanswered = bool(expected.size) and not self.counted.any()
        if self.fits:
            self.counted = self.counted & ~self._are_both_masked(wanted, self.numbers(actual))
        self.signal = np.where(self.counted & (np.abs(wanted) < FINITE), wanted, 0)

    def exact(self, draws: Draws) -> Array | None:
        """A table puts its draws in the order of what is expected, which may be a framework's own answer."""
        return self.expected if self.table else draws.exact(self.name)

    def passed(self, error: Array, tolerance: Tolerance) -> Finding:
        found = self._figures("passed", error, tolerance)
        is_quantized = self.draws and self.draws.model.is_quantized(self.name)
        has_same_codes = is_quantized and peak(error) < _SAME_CODES * found.scale
        if isinstance(tolerance, Measured) and tolerance.is_too_wide and not has_same_codes:
            return self.chaotic(found, f"rounding alone moves it by {found.noise:.2g} of its norm")
        if np.count_nonzero(np.isnan(self.expected)) > MOSTLY * self.expected.size:
            return Finding("not-compared", "the reference gives little but NaN for these inputs")
        return found

    def chaotic(self, found: Finding, why: str) -> Finding:
        detail = f"it is too sensitive to compare: {why}"
        return self.unless_unlike(replace(found, outcome="not-compared", detail=detail, is_chaotic=True))

    def unless_unlike(self, found: Finding) -> Finding:
        """Whatever decides an output's values, it does not make it silent or many times as loud."""
        if self.draws is None or self.is_whole or not self.actual.size:
            return found
        own, sizes = rms(self.numbers(self.actual)), [rms(np.nan_to_num(self.numbers(self.expected)))]
        factor = LAWLESS if min(self.actual.size, self.expected.size) >= FEW else np.inf
        drawn = self.draws.of(self.name)
        while not (
            min(sizes) / factor <= own <= max(sizes) * factor
            if own
            else min(sizes) < max(sizes) / 100 or not min(sizes)
        ):
            if (more := next(drawn, None)) is None:
                detail = f"its values are about {own:.3g}, and the reference's about {sizes[0]:.3g}"
                return replace(found, outcome="mismatch", detail=detail, is_chaotic=False, excess=np.inf)
            sizes.append(rms(np.nan_to_num(self.numbers(more[0]))))
        return found

    def wrong_shape(self) -> Finding:
        detail = f"its shape is {list(self.actual.shape)}, and should be {list(self.expected.shape)}"
        return Finding("mismatch", detail)

    def mismatch(self, error: Array, tolerance: Tolerance) -> Finding:
        if peak(error) >= FINITE / 2:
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
        scale = rms(self.signal)
        found = Finding(
            outcome, None, peak(error), scale, rms(error) / (scale or 1), excess=tolerance.excess(error)
        )
        if not isinstance(tolerance, Measured):
            return found
        noise = tolerance.norm / (scale or 1)
        largest = tolerance.largest / scale if scale and tolerance.draws else None
        return replace(found, noise=noise, largest_noise=largest, tolerance=tolerance.multiple * noise)

    def has_new_nan(self) -> bool:
        if self.is_whole or not (nans := np.isnan(self.actual)).any():
            return False
        if self.fits and self.name not in self.facts.random:
            return bool((nans & ~np.isnan(self.expected) & (self.counted | np.isinf(self.expected))).any())
        return not np.isnan(self.expected).any()

    def _are_both_masked(self, wanted: Array, got: Array) -> Array:
        """Equal infinities; and masked scores, whose "lowest number" depends on the precision."""
        masked = (np.abs(wanted) >= FINITE) & (wanted == got)
        lowest = float(np.nanmin(wanted, initial=0))
        if self.is_whole or lowest > 0.99 * MASKING:
            return np.asarray(masked)
        is_lowest = wanted <= 0.99 * lowest
        if lowest <= 1e5 * MASKING:
            masked |= is_lowest & (got <= MASKING)
        elif not self.is_fixed and 0 < peak(np.nan_to_num(wanted[~is_lowest])) < -lowest / 10:
            masked |= is_lowest & (np.abs(got - wanted) <= -lowest / 100)
        return np.asarray(masked)

    def difference(self, first: Array, second: Array) -> Array:
        difference = self.numbers(first) - self.numbers(second)
        if self.is_whole:  # float64 cannot tell the largest integers apart
            difference = np.where((first != second) & (difference == 0), 1, difference)
        return np.where(self.counted, difference, 0)

    def numbers(self, array: Array) -> Array:
        return np.asarray(np.clip(array.astype(self._wide, copy=False), -FINITE, FINITE))
