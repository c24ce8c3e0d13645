"""How large an error may be: a small multiple of the measured noise, or what the user set."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from farm.records.spec import VerifyOptions
from farm.workers.graph.nodes import Array
from farm.workers.verify.formats import FP16, NEGLIGIBLE, Format

_MULTIPLE = 2.5  # of the noise's norm; a single element may be off by twice as many of the noise's largest
# The largest of many draws is well above the usual one where the noise has few directions, as in a
# classifier's logits. Counting it in full would hide small faults there.
_OF_THE_LARGEST_DRAW = 0.8
_TOO_WIDE = 0.65  # a tolerance of this share of an output's norm would let nearly anything pass
_SUBNORMAL_FP16 = 2.0**-25
_MOST_SLICES = 256
_LEAST_SLICE = 16
# For --rtol without --atol and the reverse, and where noise cannot be measured. atol is in units of the
# output's root mean square.
_DEFAULTS = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 8e-2, "quantized": 1e-1, "int8": 1e-1}
_DEFAULTS["fp8"] = _DEFAULTS["int8"]


class Tolerance(Protocol):
    def excess(self, error: Array) -> float:
        """The error over what is allowed, so at most 1 for one that passes."""

    @property
    def reach(self) -> float | Array:
        """How far a single element may be off."""


@dataclass
class Fixed:
    """An element passes if |actual - expected| <= atol + rtol * |expected|."""

    rtol: float
    atol: float
    expected: Array

    @classmethod
    def of(cls, given: VerifyOptions, precision: str, expected: Array) -> "Fixed":
        rtol, atol = settings(given, precision)
        return cls(rtol, atol if given.atol is not None else atol * rms(expected) + 1e-6, expected)

    @property
    def reach(self) -> Array:
        return np.asarray(self.atol + self.rtol * np.abs(self.expected))

    def excess(self, error: Array) -> float:
        return float((np.abs(error) / np.maximum(self.reach, NEGLIGIBLE)).max(initial=0))


def settings(given: VerifyOptions, precision: str) -> tuple[float, float]:
    default = _DEFAULTS[precision]
    return default if given.rtol is None else given.rtol, default if given.atol is None else given.atol


@dataclass
class Measured:
    """It only widens as draws are added, so an error that passes needs no more of them."""

    expected: Array
    held_in: Format
    scale: float = field(init=False)
    norm: float = 0.0  # the noise's root mean square
    largest: float = 0.0
    draws: list[Array] = field(default_factory=list)
    outputs: int = 1  # of the model, any of which may fail it
    _sizes: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        # No draw is needed to know that the output itself is rounded.
        least = _SUBNORMAL_FP16 if self.held_in == FP16 else NEGLIGIBLE
        self.scale = rms(self.expected)
        self.norm = max(self.norm, self.held_in.unit * self.scale / 2, least)
        self.largest = max(self.largest, self.held_in.unit * peak(self.expected), least)

    def add(self, noise: Array) -> None:
        self.draws.append(noise)
        self._sizes.append(rms(noise))
        sizes = np.array(self._sizes)
        # Among many outputs, one is likely to have its noise this many deviations above the usual.
        luckless = rms(sizes) + math.sqrt(2 * math.log(self.outputs)) * float(sizes.std())
        self.norm = max(self.norm, luckless, _OF_THE_LARGEST_DRAW * self._sizes[-1])
        self.largest = max(self.largest, peak(noise))

    @property
    def multiple(self) -> float:
        """Few elements say less about the noise."""
        return _MULTIPLE * (1 + 1 / math.sqrt(self.expected.size or 1))

    @property
    def reach(self) -> float:
        return 2 * self.multiple * self.largest

    @property
    def is_too_wide(self) -> bool:
        return self.scale > 0 and self.multiple * self.norm > _TOO_WIDE * self.scale

    def overall_excess(self, error: Array) -> float:
        return max(rms(error) / (self.multiple * self.norm), peak(error) / self.reach)

    def excess(self, error: Array) -> float:
        overall = self.overall_excess(error)
        return overall if overall > 1 or not error.size else max(overall, self._in_parts(error))

    def _in_parts(self, error: Array) -> float:
        """Scores beside pixel coordinates are lost in the coordinates' noise. So each part that stands clear
        of its own noise must not be grossly wrong.
        """
        worst, least = 0.0, max(self.norm / 100, 4 * _SUBNORMAL_FP16 * (self.held_in == FP16))
        for measure in self._parts():
            errors, sizes = measure(error), measure(self.expected)
            allowed = np.maximum(sizes / 10, least)
            if (errors > allowed).any():
                noise = np.max([np.zeros_like(sizes), *map(measure, self.draws)], axis=0)
                excess = errors / np.maximum(allowed, 10 * noise)
                worst = max(worst, float(excess[sizes > 30 * noise].max(initial=0)))
        return worst if worst > 1 else 0.0

    def _parts(self) -> Iterator[Callable[[Array], Array]]:
        """Each measures the rows, columns or channels, or else the elements that a few large ones dwarf."""
        size = self.expected.size
        for axis, count in enumerate(self.expected.shape):
            if 1 < count <= _MOST_SLICES and (size <= _MOST_SLICES or size >= count * _LEAST_SLICE):
                yield partial(_rms_along, axis=axis)
        if self._dwarfed is not None:
            yield lambda values: np.array([rms(values[self._dwarfed])])

    @cached_property
    def _dwarfed(self) -> Array | None:
        """Zeros are left out, since a Relu makes them of values that are anything but small."""
        sizes = np.abs(self.expected)
        small, others = (sizes > 0) & (sizes < self.scale / 4), np.count_nonzero(sizes >= self.scale / 4)
        return small if np.count_nonzero(small) >= max(_LEAST_SLICE, int(others)) else None


def rms(values: Array) -> float:
    flat = values.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size) if flat.size else 0.0


def peak(values: Array) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


def _rms_along(values: Array, axis: int) -> Array:
    slices = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    squares = np.einsum("ijk,ijk->j", slices, slices, dtype=np.float64)
    return np.asarray(np.sqrt(squares * values.shape[axis] / values.size))
