"""What changed from one engine to another. `farm diff --json` prints it."""

from typing import Literal

from farm.records.base import Record
from farm.records.budget import Measurement


class Change(Record):
    name: str
    before: str | None  # None where that engine has no such thing
    after: str | None


class Served(Record):
    """How one engine serves a shape."""

    profile: int
    median_ms: float
    activation_bytes: int


class Latency(Record):
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, tuple[int, ...]] = {}  # of the inputs that decide shapes
    before: Served | None = None  # None where that engine does not take the shape
    after: Served | None = None
    ratio: float | None = None  # after over before
    interval: tuple[float, float] | None = None  # holds the true ratio, at a confidence of 99.9%


class OutputDifference(Record):
    """The second engine's output against the first's. The measures are those of a budget."""

    name: str
    error: float | None = None
    cosine: float | None = None
    top1: float | None = None  # for whole numbers


class Agreement(Record):
    level: Literal["engine", "graph"]
    samples: int
    outputs: tuple[OutputDifference, ...]
    budget: tuple[Measurement, ...] = ()


class Difference(Record):
    before: str  # as the user named them
    after: str
    passed: bool = True
    failures: tuple[str, ...] = ()  # of the gate
    options: tuple[Change, ...] = ()
    repairs: tuple[Change, ...] = ()
    checks: tuple[Change, ...] = ()  # what each job found against its own model
    engine_bytes: tuple[int, int]
    gpu: str | None = None  # where they were timed
    latency: tuple[Latency, ...] = ()
    agreement: Agreement | None = None
    warnings: tuple[str, ...] = ()
