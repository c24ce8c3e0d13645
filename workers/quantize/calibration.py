"""What each channel of the layers' inputs holds. Samples stream through, and only sums are kept."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from farm.workers.graph.nodes import Array
from farm.workers.quantize.layers import Source

BINS = 64
_EARLY = 0.25
_LARGEST = 1e15  # whose square float32 still holds
_AT_ONCE = 1 << 20  # elements


class Channels:
    """`add` every sample, and then `count` every sample."""

    def __init__(self, channels: int) -> None:
        self.rows = 0
        self.low, self.high = np.full(channels, np.inf, np.float32), np.full(channels, -np.inf, np.float32)
        self.early = self.low, self.high  # the ranges after the first few samples
        self._sums, self._squares = np.zeros(channels), np.zeros(channels)
        self._counts = np.zeros(channels * BINS, np.int64)

    def add(self, rows: Array) -> None:
        self.rows += len(rows)
        self.low, self.high = np.minimum(self.low, rows.min(axis=0)), np.maximum(self.high, rows.max(axis=0))
        self._sums += rows.sum(axis=0, dtype=np.float64)
        self._squares += np.square(rows, dtype=np.float64).sum(axis=0)

    def count(self, rows: Array) -> None:
        bins = ((rows - self.low) / np.maximum((self.high - self.low) / BINS, 1e-30)).clip(0, BINS - 1)
        places = bins.astype(np.intp) + np.arange(len(self.low)) * BINS
        self._counts += np.bincount(places.ravel("K"), minlength=len(self._counts))

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.low, self.high

    @property
    def mean(self) -> Array:
        return self._sums / self.rows

    @property
    def variance(self) -> Array:
        return np.asarray(self._squares / self.rows - self.mean**2).clip(0)

    @property
    def histogram(self) -> tuple[Array, Array]:
        """By channel and bin: the value, and its share of the rows."""
        shares = self._counts.reshape(-1, BINS) / self.rows
        return np.linspace(self.low, self.high, BINS, axis=1), shares.astype(np.float32)


def calibrate(
    runs: Callable[[], Iterable[Mapping[str, Array]]], sources: Collection[Source], samples: int
) -> dict[Source, Channels]:
    """Each call of `runs` goes through the samples. A tensor that never had a finite row is left out."""
    found: dict[Source, Channels] = {}
    for take in (Channels.add, Channels.count):
        for number, tensors in enumerate(runs()):
            for name, axis in sources:
                channels = tensors[name].shape[axis]
                rows, step = (
                    np.moveaxis(tensors[name], axis, -1).reshape(-1, channels),
                    _AT_ONCE // channels + 1,
                )
                for start in range(0, len(rows), step):
                    if len(some := _finite(rows[start : start + step])):
                        if (name, axis) not in found:
                            found[name, axis] = Channels(channels)
                        take(found[name, axis], some)
            for own in found.values() if take is Channels.add else ():
                if number < samples * _EARLY or not np.isfinite(own.early[0]).all():
                    own.early = own.low, own.high
    return found


def _finite(rows: Array) -> Array:
    """A position that a mask hides may hold anything."""
    is_usable = np.abs(rows) < _LARGEST
    return rows if is_usable.all() else rows[is_usable.all(axis=1)]
