"""Find by trial how many threads copy a large input fastest, since that differs from host to host."""

import statistics

from farm.host.resources import usable_cores

_COUNTS = (4, 8, 16, 2, 1)  # in the order that they are tried
_LEAST_SHARE = 500_000  # bytes
_TRIALS = 3
_FASTER = 0.9  # a smaller gain is not worth more of the caller's cores


def most_copiers() -> int:
    return min(max(_COUNTS), usable_cores())


class CopierCount:
    """For inputs of about one size. The first calls try each count in turn, and the fastest stays."""

    def __init__(self, size: int, most: int) -> None:
        counts = (max(1, min(count, most, size // _LEAST_SHARE)) for count in _COUNTS)
        self._paces: dict[int, list[float]] = {count: [] for count in counts}
        self.count, self._is_settled = next(iter(self._paces)), len(self._paces) == 1

    def record(self, seconds_per_byte: float) -> None:
        """Of a copy by `count` threads."""
        if self._is_settled:
            return
        self._paces[self.count].append(seconds_per_byte)
        self.count = min(self._paces, key=lambda count: len(self._paces[count]))
        if len(self._paces[self.count]) == _TRIALS:
            paces = {count: statistics.median(own) for count, own in self._paces.items()}
            self.count = min(count for count, pace in paces.items() if _FASTER * pace <= min(paces.values()))
            self._is_settled = True
