"""Choose how a tensor is quantized, by the error that this leaves in the layers that read it.

Q/DQ nodes have one symmetric scale for a whole activation, which a few outlying channels would decide. So
each channel may first be shifted, and divided by a factor that the weights take over (SmoothQuant). The
weights and the bias undo both exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import ml_dtypes
import numpy as np
import onnx_ir as ir

from farm.workers.graph.nodes import Array
from farm.workers.quantize.calibration import Channels
from farm.workers.quantize.layers import Layer

_STRENGTHS = (0.3, 0.5, 0.7, 0.85, 1.0)  # how much of a channel's range goes to the weights
_FLOORS = (0.25, 0.75, 0.98)  # a quiet channel is given room for the peak at this quantile of all channels
_RANGES = (4.0, 2.8, 2.0, 1.6, 1.3, 1.1, 0.95, 0.8, 0.65, 0.5, 0.35)  # as multiples of the peak
_UNSEEN = 1.15  # traffic is taken to go this much further from the mean than the samples did
_SETTLED = 2.5  # where channels' peaks still grow by more than this, they are not to be relied on
_WORTH = 0.8  # a step before the quantizer must cut the squared error to this share
_FP8_HEADROOM = 2.0  # it costs a float nothing
_TINY = 1e-12
_MIDPOINT = 2  # its place among the shifts

Ends = tuple[Array, Array]  # each channel's least and greatest value


@dataclass(frozen=True)
class Format:
    dtype: ir.DataType
    largest: float
    opset: int

    def codes(self, steps: Array) -> Array:
        kept = steps.clip(-self.largest, self.largest)
        return np.rint(kept).astype(np.int8) if self is INT8 else kept.astype(ml_dtypes.float8_e4m3fn)


INT8, FP8 = Format(ir.DataType.INT8, 127.0, 18), Format(ir.DataType.FLOAT8E4M3FN, 448.0, 19)
FORMATS = {"int8": INT8, "fp8": FP8}


@dataclass(frozen=True)
class Scaling:
    """The quantizer gets `(x - shift) / factors`."""

    step: float
    mean: Array
    shift: Array
    factors: Array


@dataclass(frozen=True)
class Weights:
    codes: Array  # as `Layer.weights` lays them out
    steps: Array  # for each output channel
    bias: Array  # to add: it undoes the shift, and the mean of the weights' rounding errors


def choose_scaling(channels: Channels, layers: Sequence[Layer], format_: Format) -> Scaling:
    mean, ones = channels.mean.astype(np.float32), np.ones_like(channels.low)
    # A convolution pads with zeros, which a shift would give another meaning.
    shifts = [0 * ones] if layers[0].is_convolution else [0 * ones, mean, (channels.low + channels.high) / 2]
    if format_ is FP8:  # its error is in proportion to each value, which only a shift can lessen
        is_centred = np.sum(channels.variance) < _WORTH * np.sum(channels.variance + mean**2)
        shift = shifts[1] if is_centred and len(shifts) > 1 else shifts[0]
        step = max(float(_peaks(channels.ends, shift).max()), _TINY) * _FP8_HEADROOM / format_.largest
        return Scaling(step, mean, shift, ones)
    return _least_error(channels, layers, shifts)


def _least_error(channels: Channels, layers: Sequence[Layer], shifts: Sequence[Array]) -> Scaling:
    """For int8. A channel's error counts by its gain: the sum of the squares of the weights that read it."""
    mean, ones = channels.mean.astype(np.float32), np.ones_like(channels.low)
    magnitudes = [np.abs(layer.weights()) for layer in layers]
    gains = np.sum([np.square(own).sum(axis=(1, 3)).ravel() for own in magnitudes], axis=0)
    reaches = [(own.max(axis=3), own.shape[3]) for own in magnitudes]
    values, shares = channels.histogram
    values = mean[:, None] + (values - mean[:, None]) * np.float32(_UNSEEN)
    variance = channels.variance
    norms = np.sqrt(gains).clip(max(np.sqrt(gains.max()) / 100, _TINY))
    room, multiples = 1.0, list(_RANGES)
    if (growth := _growth(channels, mean)) > _SETTLED:  # any channel may yet grow so, up to the loudest
        room, multiples = growth, [own for own in _RANGES if own > 1]

    def smoothed(ends: Ends, shift: Array, smoothing: tuple[float, float] | None) -> tuple[Array, float]:
        """The factors, and the peak after them."""
        peaks = _peaks(ends, shift)
        if smoothing is None:
            return ones, float(peaks.max())
        strength, floor = smoothing
        peaks = np.minimum(_floored(peaks, floor) * room, max(peaks.max(), _TINY))
        factors = peaks**strength / norms ** (1 - strength)
        factors = (factors / np.median(factors)).astype(np.float32)
        return factors, float((peaks / factors).max())

    # Settings are tried with the ranges of the first samples, and scored on all. So those that would cut off
    # what calibration has not seen, as a channel that fires for one class, lose.
    errors = {}
    for place, shift in enumerate(shifts):
        distances = np.abs(values - shift[:, None])
        furthest = distances.max(axis=1)
        for smoothing in (None, *product(_STRENGTHS, _FLOORS)):
            factors, peak = smoothed(channels.early, shift, smoothing)
            error = sum(_weights_error(reach, window, factors, variance) for reach, window in reaches)
            handicap = 1 / _WORTH ** (bool(place) + bool(smoothing))
            if smoothing or place == _MIDPOINT:  # these rely on each channel's own range
                handicap *= room
            for multiple in multiples:
                limits = factors * np.float32(peak * multiple)
                over = furthest > limits
                cut = np.maximum(distances[over] - limits[over, None], 0)
                clipping = np.sum((shares[over] * cut * cut).sum(axis=1) * gains[over])
                rounding = np.sum(np.square(limits / INT8.largest) * gains) / 12
                errors[place, smoothing, multiple] = (error + clipping + rounding) * handicap
    place, smoothing, multiple = min(errors, key=errors.__getitem__)
    factors, peak = smoothed(channels.ends, shifts[place], smoothing)
    return Scaling(max(peak * multiple, _TINY) / INT8.largest, mean, shifts[place], factors)


def quantize_weights(layer: Layer, scaling: Scaling, format_: Format) -> Weights:
    weights = layer.weights()
    factors, mean, shift = (
        a.reshape(len(weights), 1, -1) for a in (scaling.factors, scaling.mean, scaling.shift)
    )
    scaled = weights * factors[..., None]
    steps = np.maximum(np.abs(scaled).max(axis=(2, 3), keepdims=True) / np.float32(format_.largest), _TINY)
    codes = format_.codes(scaled / steps)
    rounded = (codes.astype(np.float32) * steps).sum(axis=3)
    bias = (weights.sum(axis=3) * mean - rounded * ((mean - shift) / factors)).sum(axis=2, dtype=np.float64)
    return Weights(codes, steps.ravel(), bias.ravel().astype(np.float32))


def _peaks(ends: Ends, shift: Array) -> Array:
    peaks: Array = np.maximum(ends[1] - shift, shift - ends[0])
    return peaks


def _floored(peaks: Array, quantile: float) -> Array:
    return np.asarray(peaks.clip(max(np.quantile(peaks, quantile), peaks.max() / 1000, _TINY)))


def _growth(channels: Channels, mean: Array) -> float:
    """How far some channels outgrew their first samples."""
    early, final = (_floored(_peaks(ends, mean), _FLOORS[0]) for ends in (channels.early, channels.ends))
    return float(np.quantile(final / early, _FLOORS[-1]))


def _weights_error(reach: Array, window: int, factors: Array, variance: Array) -> float:
    """Rounding errors meet only the input's variance, since the bias makes up for its mean."""
    by_group = factors.reshape(len(reach), 1, -1)
    steps = (reach * by_group).max(axis=2) / INT8.largest
    spread = (variance.reshape(by_group.shape) / by_group**2).sum(axis=2)
    return float(np.sum(np.square(steps) * spread)) * window / 12
