"""One axis of a picture: where a size lies on it, and its ticks."""

import math
from collections.abc import Iterable

MARGIN = 5  # percent, on each side


class Scale:
    def __init__(
        self, label: str, values: Iterable[int], *, is_upward: bool = False, may_be_log: bool = True
    ) -> None:
        ordered = sorted(values) or [0]
        self.label = label
        self._low, self._high = ordered[0], ordered[-1]
        self._is_upward = is_upward
        above_zero = [value for value in ordered if value > 0] or [1]
        self._least = above_zero[0]
        # On a linear scale, most of these would crowd into one corner.
        is_crowded = self._high >= 32 * self._least and 6 * above_zero[len(above_zero) // 2] < self._high
        self.is_log = may_be_log and self._low >= 0 and is_crowded

    def place(self, value: float) -> float:
        low, at, high = (self._log(v) if self.is_log else v for v in (self._low, value, self._high))
        share = (at - low) / (high - low) if high > low else 0.5
        return round(MARGIN + (100 - 2 * MARGIN) * (1 - share if self._is_upward else share), 2)

    def ticks(self) -> list[tuple[int, float]]:
        """Both ends, and round values that keep clear of them."""
        low, high = self._low, self._high
        if self.is_log:
            powers = range(0, high.bit_length(), math.ceil(math.log2(high / self._least) / 7))
            between = [2**n for n in powers if 2**n >= self._least]
        else:
            step = 2 ** max(0, math.ceil(math.log2(max(high - low, 1) / 8)))
            between = list(range(low - low % step, high, step))
        first, last = sorted((self.place(low), self.place(high)))
        clear = [value for value in between if first + 7 < self.place(value) < last - 7]
        return [(value, self.place(value)) for value in sorted({low, *clear, high})]

    def labelled_ticks(self) -> list[tuple[str, float]]:
        """In short, unless two would then read the same."""
        ticks = self.ticks()
        is_distinct = len({_short(value) for value, _ in ticks}) == len(ticks)
        return [(_short(value) if is_distinct else str(value), at) for value, at in ticks]

    def _log(self, value: float) -> float:
        """Zero, as of an empty cache, has no logarithm. It gets a notch of its own below the rest."""
        return (
            math.log(value) if value > 0 else math.log(self._least) - math.log(self._high / self._least) / 8
        )


def _short(number: int) -> str:
    if abs(number) < 10_000:
        return str(number)
    rounded = round(number, 3 - len(str(abs(number))))
    power = min((len(str(abs(rounded))) - 1) // 3, 6)
    return f"{rounded / 1000**power:g}{' kMGTPE'[power]}"
