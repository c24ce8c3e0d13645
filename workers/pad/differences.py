"""Whether two results are the same, but for the order in which other shapes sum."""

import numpy as np

from farm.workers.graph.nodes import Array

_FINITE = 1e30
_MOST_COLUMNS = 16  # up to here, each place on the last axis may have a meaning and a size of its own
_SMALL_COLUMN, _SMALLEST_COLUMN = 1 / 30, 1 / 300  # of the whole tensor's size


def difference(wanted: Array, got: Array, tolerance: float, *, must_answer: bool = False) -> str | None:
    """`tolerance` is a share of each element, and of the tensor's median size."""
    if got.shape != wanted.shape:
        return f"has the shape {list(got.shape)} in place of {list(wanted.shape)}"
    if np.array_equal(wanted, got):
        return None
    if wanted.dtype.kind not in "fV":
        return "changes"
    wanted, got = finite(wanted), finite(got)
    if must_answer and np.isnan(wanted).all():
        return "has nothing but NaN to compare"
    scale = typical_size(wanted)
    if np.allclose(got, wanted, tolerance, tolerance * _by_column(wanted, scale), equal_nan=True):
        return None
    error = np.abs(got - wanted)[~np.isnan(wanted)].max(initial=0)
    if not 0 < error < _FINITE / 2:
        return "gains or loses a NaN or an infinity"
    return f"changes by up to {error:.2g}, where values are about {scale:.2g},"


def finite(array: Array) -> Array:
    return np.clip(array.astype(np.float32), -_FINITE, _FINITE)


def typical_size(array: Array) -> float:
    sizes = np.abs(array[np.abs(array) > 0])
    return float(np.median(sizes)) if sizes.size else 0.0  # masked scores would drown a mean


def _by_column(array: Array, scale: float) -> Array | float:
    """A score beside a box's corners is held to its own size."""
    if array.ndim < 2 or not 1 < array.shape[-1] <= _MOST_COLUMNS:
        return scale
    peaks = np.nan_to_num(np.abs(array)).reshape(-1, array.shape[-1]).max(axis=0)
    return np.where(peaks < _SMALL_COLUMN * scale, np.maximum(peaks, _SMALLEST_COLUMN * scale), scale)
