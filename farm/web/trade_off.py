"""The picture of a job's precisions: each one's latency against what it loses."""

import math
from dataclasses import dataclass

from farm.records.budget import Measurement
from farm.records.precisions import Precisions
from farm.web.scale import MARGIN

_LEAST_LOSS = 1e-7  # float32's own rounding; a log scale has no place for 0
_LABELS = {"cosine": "1 - cosine", "top1": "1 - top1", "error": "error"}
_TICKS = 4


@dataclass(frozen=True)
class Mark:
    precision: str
    x: float  # percent
    y: float
    is_kept: bool
    is_ruled_out: bool


@dataclass(frozen=True)
class TradeOff:
    label: str  # of the upward axis
    marks: list[Mark]
    budget: float  # its line's place
    across: list[tuple[str, float]]
    upward: list[tuple[str, float]]


def trade_off(table: Precisions) -> TradeOff | None:
    """Of several budgets, it draws the one that came nearest to its limit."""
    timed = [(own, own.latency_ms) for own in table.tried if own.latency_ms and own.measurements]
    if len(timed) < 2:
        return None
    nearest = max((found for own, _ in timed for found in own.measurements), key=_share_spent)
    losses = [
        (own, ms, _loss(found, found.value))
        for own, ms in timed
        for found in own.measurements
        if (found.output, found.measure) == (nearest.output, nearest.measure)
    ]
    allowed, slowest = _loss(nearest, nearest.limit), max(ms for _, ms in timed)
    powers = [math.log10(loss) for loss in (allowed, *(loss for *_, loss in losses))]
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)

    def across(ms: float) -> float:
        return round(MARGIN + (100 - 3 * MARGIN) * ms / slowest, 2)

    def upward(loss: float) -> float:
        return round(MARGIN + (100 - 2 * MARGIN) * (high - math.log10(loss)) / (high - low), 2)

    step = 10.0 ** math.floor(math.log10(slowest / _TICKS))
    step *= next(factor for factor in (1, 2, 5, 10) if slowest / (step * factor) <= _TICKS + 2)
    return TradeOff(
        f"{_LABELS[nearest.measure]} of {nearest.output}",
        [
            Mark(own.precision, across(ms), upward(loss), own.precision == table.kept, bool(own.reason))
            for own, ms, loss in losses
        ],
        upward(allowed),
        [(f"{n * step:g}", across(n * step)) for n in range(int(slowest / step) + 1)],
        [(f"{10.0**power:g}", upward(10.0**power)) for power in range(low, high + 1)],
    )


def _loss(found: Measurement, value: float) -> float:
    return max(value if found.measure == "error" else 1 - value, _LEAST_LOSS)


def _share_spent(found: Measurement) -> float:
    return _loss(found, found.value) / _loss(found, found.limit)
