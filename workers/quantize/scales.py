"""Choose how a tensor is quantized, by the error that this leaves in the layers that read it.

Q/DQ nodes have one symmetric scale for a whole activation, which a few outlying channels would decide. So
each channel may first be shifted, and divided by a factor that the weights take over (SmoothQuant). The
weights and the bias undo both exactly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from farm.workers.graph.nodes import Array
from farm.workers.quantize.calibration import Channels
from farm.workers.quantize.layers import Layer

_STRENGTHS = (0.25, 0.5, 0.65, 0.8)  # how much of a channel's range goes to the weights
_CLIPS = (1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)  # the range, as a share of the peak
_UNSEEN = 1.15  # other inputs go about this much further from the mean than the samples did
_WORTH = 0.8  # a step before the quantizer must cut the squared error to this share
_FP8_HEADROOM = 2.0  # it costs a float nothing
_TINY = 1e-12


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
        step = max(float(_peaks(channels, shift).max()), _TINY) * _FP8_HEADROOM / format_.largest
        return Scaling(step, mean, shift, ones)
    magnitudes = [np.abs(layer.weights()) for layer in layers]
    gains = np.sum([np.square(own).sum(axis=(1, 3)).ravel() for own in magnitudes], axis=0)
    reaches = [own.max(axis=3) for own in magnitudes]
    values, shares = channels.histogram
    values = mean[:, None] + (values - mean[:, None]) * np.float32(_UNSEEN)
    variance = channels.variance

    def candidates() -> Iterator[tuple[float, Scaling]]:
        for shift in shifts:
            peaks, distances = _peaks(channels, shift), np.abs(values - shift[:, None])
            for factors in (ones, *_smoothings(peaks, gains)):
                weights_error = sum(
                    _weights_error(reach, own.shape[3], factors, variance)
                    for reach, own in zip(reaches, magnitudes, strict=True)
                )
                steps_before = int(shift.any()) + (factors is not ones)
                for clip in _CLIPS:
                    step = max(float((peaks / factors).max()) * _UNSEEN * clip, _TINY) / format_.largest
                    cut = np.maximum(distances - (step * format_.largest * factors)[:, None], 0)
                    errors = (shares * cut * cut).sum(axis=1) + np.square(step * factors) / 12
                    error = float(np.sum(errors * gains)) + weights_error
                    yield error / _WORTH**steps_before, Scaling(step, mean, shift, factors)

    return min(candidates(), key=lambda candidate: candidate[0])[1]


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


def _peaks(channels: Channels, shift: Array) -> Array:
    return np.maximum(channels.high - shift, shift - channels.low)


def _smoothings(peaks: Array, gains: Array) -> Iterator[Array]:
    # A channel that was quiet on the samples may not stay so.
    peaks, norms = (
        np.maximum(a, max(np.median(a) / 2, a.max() / 1000, _TINY)) for a in (peaks, np.sqrt(gains))
    )
    for strength in _STRENGTHS:
        factors = peaks**strength / norms ** (1 - strength)
        yield (factors / np.median(factors)).astype(np.float32)


def _weights_error(reach: Array, window: int, factors: Array, variance: Array) -> float:
    """Rounding errors meet only the input's variance, since the bias makes up for its mean."""
    by_group = factors.reshape(len(reach), 1, -1)
    steps = (reach * by_group).max(axis=2) / INT8.largest
    spread = (variance.reshape(by_group.shape) / by_group**2).sum(axis=2)
    return float(np.sum(np.square(steps) * spread)) * window / 12
