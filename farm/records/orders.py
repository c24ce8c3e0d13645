"""What a client hands to the farm, once a request has been checked and its files have been hashed."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from farm.errors import FarmError
from farm.records.base import Record
from farm.records.request import DEFAULT_PRIORITY, DEFAULT_TIMEOUT_SECONDS
from farm.records.shape_request import Observation
from farm.records.spec import Blob, BuildSpec, VerifyOptions

MOST_JOBS_A_BATCH = 10_000


class Order(Record):
    """One job to make. It has no cache key, since the farm works that out itself."""

    key: str = Field(min_length=1, max_length=100)  # random: an order that comes twice makes one job
    name: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    source: str = Field(max_length=10_000, pattern=r"^[^\x00]*$")  # only ever shown
    spec: BuildSpec
    shape_flags: tuple[str, ...] = ()
    folder: str | None = Field(default=None, max_length=10_000)  # see `Asked`
    left_out: tuple[Observation, ...] = ()
    priority: int = Field(default=DEFAULT_PRIORITY, ge=0, le=9)
    timeout: float = Field(default=DEFAULT_TIMEOUT_SECONDS, gt=0, allow_inf_nan=False)
    force: bool = False
    batch: str | None = Field(default=None, pattern=r"^batch-[0-9a-f]{10}$")
    place: int = Field(default=0, ge=0, le=2**31 - 1)  # in its batch


class Asked(Record):
    """What a job asked for. Its spec is its build's, which may have been checked more than it asked."""

    spec: BuildSpec
    shape_flags: tuple[str, ...] = ()
    # Where it was submitted. None unless its source and its flags, read from there, say all that it took.
    folder: str | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    verify: VerifyOptions | None = None
    left_out: tuple[Observation, ...] = ()  # of its shape sets' requests, for not being this model's
    is_whole: bool = True  # False if a later release gave it options that this one lacks


class DryRun(Record):
    name: str
    target: str
    action: Literal["build", "cached"]
    reasons: tuple[str, ...] = ()


class MissingFilesError(FarmError):
    """An order names files that the store lacks."""

    code = "damaged"

    def __init__(self, blobs: Sequence[Blob]) -> None:
        super().__init__(
            f"the store no longer has {len(blobs)} of the job's files whole",
            "submit the model itself: what is damaged is stored anew",
        )
        self.blobs = blobs


def blobs_in(value: object) -> Iterator[tuple[str | None, Blob]]:
    """Every file that a spec names, with its path if it has one."""
    if isinstance(value, Blob):
        yield None, value
    elif isinstance(value, dict):
        yield from ((name, item) for name, item in value.items() if isinstance(item, Blob))
    elif isinstance(value, Record):
        for _, field in value:
            yield from blobs_in(field)
    elif isinstance(value, tuple) and value and isinstance(value[0], Blob):
        yield from ((None, item) for item in value)
