"""What an engine may lose against the model, and what it was measured to lose."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, cast

from farm.errors import InputError, did_you_mean, listed
from farm.records.base import Record
from farm.units import counted

Measure = Literal["cosine", "top1", "error"]
QUANTIZED = ("int8", "fp8")
LEAST_SAMPLES = 8  # to quantize: half calibrate, and half are held out
MOST_SAMPLES = 512
FIRST_WITH_BF16, FIRST_WITH_FP8 = 80, 89
_SYNTAX = re.compile(
    r"(?:(?P<output>.+):)?\s*(?P<measure>cosine|top-?1|error)\s*(?:@(?P<axis>\d)\s*)?=(?P<limit>[^=]+)", re.I
)


def halves(digests: Iterable[str]) -> tuple[list[str], list[str]]:
    """The samples that calibrate, and those that are held out. Neither order nor a repeat changes them."""
    distinct = sorted(set(digests))
    return distinct[::2], distinct[1::2]


class Budget(Record):
    measure: Measure
    limit: float  # the most for an error, and the least for the others
    output: str | None = None  # None stands for each output that can be measured so
    axis: int | None = None  # that a row runs along, if not the last

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Raises ValueError."""
        if not (match := _SYNTAX.fullmatch(text.strip())):
            raise ValueError(
                f"{text!r:.60} is not cosine=0.99, top1=0.99 or error=0.02, with or without OUTPUT:"
            )
        measure, number = cast(Measure, match["measure"].lower().replace("-", "")), match["limit"].strip()
        try:
            limit = float(f"{number[:-1].strip()}e-2" if number.endswith("%") else number)
        except ValueError:
            limit = math.nan
        if not 0 <= limit <= 1:
            raise ValueError(f"{measure} takes a number from 0 to 1, and is given {number!r:.30}")
        axis = int(match["axis"]) if match["axis"] else None
        return cls(measure=measure, limit=limit, output=match["output"], axis=axis)

    def __str__(self) -> str:
        axis = "" if self.axis is None else f"@{self.axis}"
        return f"{f'{self.output}:' if self.output else ''}{self.measure}{axis}={self.limit}"

    def require_output(self, outputs: Collection[str]) -> None:
        if self.output and self.output not in outputs:
            raise InputError(
                f"--budget {self}: the model has no output {self.output}",
                f"{did_you_mean(self.output, outputs)}its outputs are {listed(outputs)}",
            )


class Measurement(Record):
    output: str
    measure: Measure
    limit: float
    value: float
    rows: int
    margin: float = 0.0  # about how much worse it may be on other inputs, or with a GPU's rounding

    @property
    def slack(self) -> float:
        return self.limit - self.value if self.measure == "error" else self.value - self.limit

    def describe(self) -> str:
        bound = "at most" if self.measure == "error" else "at least"
        # A figure that only just misses its limit must not be shown as the limit itself, nor as a perfect 1.
        digits = next((n for n in range(4, 10) if float(f"{self.value:.{n}g}") not in (self.limit, 1)), 0)
        digits = digits or next((n for n in range(4, 17) if float(f"{self.value:.{n}g}") != self.limit), 4)
        return f"{self.measure} of {self.output} is {self.value:.{digits}g} (budget: {bound} {self.limit})"


class Accuracy(Record):
    """Against the model as it was given, on samples that calibration did not see."""

    level: Literal["engine", "graph"]
    samples: int
    measurements: tuple[Measurement, ...]

    @property
    def missed(self) -> list[Measurement]:
        return [found for found in self.measurements if found.slack < 0]

    def describe(self) -> Iterator[str]:
        yield from (found.describe() for found in self.measurements)
        where = "the engine" if self.level == "engine" else "its graph on the CPU, and not on the engine"
        yield f"measured with {counted(self.samples, 'held-out sample')}, on {where}"


class LeftLayer(Record):
    node: str
    reason: str
    harm: float | None = None  # the outputs' relative error when this layer alone has the lower precision


class Quantization(Record):
    """A layer is a matrix multiplication or a convolution that has weights."""

    precision: str
    layers: int
    share: float  # of the layers' multiplications, those that are quantized
    samples: int  # that it was calibrated on
    left: tuple[LeftLayer, ...] = ()  # in fp32

    @property
    def quantized(self) -> int:
        return self.layers - len(self.left)

    def describe(self) -> Iterator[str]:
        yield (
            f"{self.quantized} of {counted(self.layers, 'layer')} in {self.precision}, with {self.share:.0%} "
            f"of their work; calibrated on {counted(self.samples, 'sample')}"
        )
        by_reason: dict[str, list[str]] = {}
        for layer in self.left:
            harm = "" if layer.harm is None else f" (error {layer.harm:.2g} alone)"
            by_reason.setdefault(layer.reason, []).append(layer.node + harm)
        yield from (f"in fp32, {reason}: {listed(names, 12)}" for reason, names in by_reason.items())
