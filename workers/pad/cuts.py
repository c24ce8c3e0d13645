"""How the outputs' sizes follow a dimension, and so where each is cut."""

from collections.abc import Mapping

from farm.records.padding import Cut, Shape

_MOST_STRIDE = 1024


def fit_cuts(shapes: Mapping[int, Shape]) -> tuple[Cut, ...] | None:
    """From one output's shape at each size of the dimension. None if it follows no rule that a cut has."""
    if len(set(map(len, shapes.values()))) > 1:
        return None
    cuts = []
    for axis, column in enumerate(zip(*shapes.values(), strict=True)):
        if len(set(column)) > 1:
            if (cut := _fit(axis, dict(zip(shapes, column, strict=True)))) is None:
                return None
            cuts.append(cut)
    return tuple(cuts)


def _fit(axis: int, lengths: Mapping[int, int]) -> Cut | None:
    low, high = min(lengths), max(lengths)
    slope = (lengths[high] - lengths[low]) / (high - low)
    for over in range(1, _MOST_STRIDE + 1):
        times = round(slope * over)
        offsets = [length * over - size * times for size, length in lengths.items()]
        if times > 0 and max(offsets) < min(offsets) + over:
            return Cut(axis=axis, times=times, plus=max(offsets), over=over)
    return None
