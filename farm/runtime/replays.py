"""Which calls of one context are worth a CUDA graph, and for how long that graph is used."""

from collections import Counter
from typing import Generic, TypeVar

Addresses = tuple[int, ...]
Captured = TypeVar("Captured")

_MAX_GRAPHS = 16
_MAX_SIGHTINGS = 1024
_SIGHTINGS_IN_A_RANGE = 16  # its graphs end with their shape, and a capture costs as much as a few calls
_FIRST_LIFETIME = 64


class Replays(Generic[Captured]):
    """A graph is tied to its addresses, so one is captured for each set of them that comes back."""

    def __init__(self, *, exact: bool) -> None:
        self.exact = exact
        self.sightings_needed = 2 if exact else _SIGHTINGS_IN_A_RANGE
        self.graphs: dict[Addresses, Captured] = {}
        self._sightings: Counter[Addresses] = Counter()
        self._launches = 0  # at this shape
        self._expiry = _FIRST_LIFETIME

    def find(self, addresses: Addresses) -> Captured | None:
        graph = self.graphs.get(addresses)
        if graph is None or self.exact:
            return graph
        self._launches += 1
        # TensorRT-RTX compiles faster kernels for a range's shape as it runs, and only a new graph has them.
        if self._launches > self._expiry:
            self._expiry *= 4
            self.graphs.clear()
            return None
        return graph

    def is_due(self, addresses: Addresses) -> bool:
        """Count a call that had no graph. After True, either `keep` one or `postpone`."""
        if len(self._sightings) >= _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[addresses] += 1
        if self._sightings[addresses] < self.sightings_needed:
            return False
        del self._sightings[addresses]
        return True

    def keep(self, addresses: Addresses, graph: Captured) -> None:
        if len(self.graphs) >= _MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
            self.postpone()  # or a caller with many buffers would pay for captures for ever
        self.graphs[addresses] = graph

    def postpone(self) -> None:
        self.sightings_needed *= 2

    def leave_shape(self) -> None:
        """A graph relies on what the context holds for its shape."""
        if self.exact:
            return
        if self.graphs and self._launches < _SIGHTINGS_IN_A_RANGE:  # they have not paid for themselves
            self.postpone()
        self.graphs.clear()
        self._sightings.clear()
        self._launches, self._expiry = 0, _FIRST_LIFETIME
