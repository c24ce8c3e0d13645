"""One model's engines in several precisions, timed against one another on a job's traffic."""

from farm.records.base import Record
from farm.records.budget import Measurement
from farm.units import counted, format_size


class TriedPrecision(Record):
    precision: str
    latency_ms: float | None = None  # the mean over the traffic of each shape's median
    engine_bytes: int | None = None
    measurements: tuple[Measurement, ...] = ()
    reason: str | None = None  # why it could not be kept, whatever its speed

    def cells(self) -> tuple[str, str, str, str]:
        worst = {own.measure: own for own in sorted(self.measurements, key=lambda own: -own.slack)}
        return (
            self.precision,
            "" if self.latency_ms is None else f"{self.latency_ms:.3f} ms",
            "" if self.engine_bytes is None else format_size(self.engine_bytes),
            ", ".join(f"{name} {own.value:.5g}" for name, own in sorted(worst.items())),
        )


class Precisions(Record):
    kept: str
    gpu: str
    shapes: int  # of the traffic, that were timed
    tried: tuple[TriedPrecision, ...]

    def describe(self) -> list[str]:
        rows = [own.cells() for own in self.tried]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, row, widths), self.remark(own)]).rstrip()
            for own, row in zip(self.tried, rows, strict=True)
        ]
        return [*lines, self.method()]

    def remark(self, tried: TriedPrecision) -> str:
        return "kept" if tried.precision == self.kept else tried.reason or ""

    def method(self) -> str:
        shapes = counted(self.shapes, "shape")
        return f"timed in turns on {self.gpu}, NumPy in to NumPy out, at {shapes} of the traffic"
