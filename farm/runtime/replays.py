"""Which calls of an exact profile are worth a CUDA graph."""

from collections import Counter
from typing import Generic, TypeVar

Addresses = tuple[int, ...]
Captured = TypeVar("Captured")

_MAX_GRAPHS = 16
_MAX_SIGHTINGS = 1024


class Replays(Generic[Captured]):
    """A graph is tied to its addresses, so one is captured for each set of them that comes back."""

    def __init__(self) -> None:
        self.graphs: dict[Addresses, Captured] = {}
        self._sightings: Counter[Addresses] = Counter()
        self._sightings_needed = 2

    def is_due(self, addresses: Addresses) -> bool:
        """Count a call that had no graph. After True, either `keep` one or `postpone`."""
        if len(self._sightings) >= _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[addresses] += 1
        if self._sightings[addresses] < self._sightings_needed:
            return False
        del self._sightings[addresses]
        return True

    def keep(self, addresses: Addresses, graph: Captured) -> None:
        if len(self.graphs) >= _MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
            self.postpone()  # or a caller with many buffers would pay for captures for ever
        self.graphs[addresses] = graph

    def postpone(self) -> None:
        self._sightings_needed *= 2
