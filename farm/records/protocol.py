"""What a client and `farm serve` say to each other, beyond orders and reports."""

import json
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from farm.errors import AccessError, FarmError, InputError
from farm.records.base import Record
from farm.records.capabilities import Capabilities
from farm.records.orders import MOST_JOBS_A_BATCH
from farm.records.results import ProfileTiming
from farm.records.shape_request import Observation
from farm.records.spec import Blob

# A new route or field needs no new number, since a server refuses those that it lacks. A change of meaning
# does. Each side sends the numbers that it speaks, as "1" or "1-2", and they must have one in common.
SPOKEN = range(1, 2)
PROTOCOL_HEADER = "Farm-Protocol"
RELEASE_HEADER = "Farm-Release"
KEY_HEADER = "Idempotency-Key"

MOST_BODY_BYTES = 32 << 20  # of JSON
MOST_IDS = 10_000

Ids = Annotated[tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")], ...], Field(max_length=MOST_IDS)]
BatchId = Annotated[str, Field(pattern=r"^batch-[0-9a-f]{10}$")]


class VersionError(FarmError):
    exit_status = 3
    code = "version"


def format_spoken(spoken: range) -> str:
    return f"{spoken[0]}-{spoken[-1]}"


def parse_spoken(text: str) -> range:
    """Empty if it cannot be read."""
    first, _, last = text.partition("-")
    try:
        return range(int(first), int(last or first) + 1)
    except ValueError:
        return range(0)


def mismatch_error(
    client: range, client_release: str, server: range, server_release: str
) -> VersionError | None:
    if max(client.start, server.start) < min(client.stop, server.stop):
        return None
    said = (
        f"a client of release {client_release:.40} cannot work with a server of release {server_release:.40}"
    )
    if server.stop <= client.start:
        return server_is_older_error(said)
    return VersionError(said, f"upgrade the client: trt-farm {server_release:.40} will do")


def server_is_older_error(message: str) -> VersionError:
    return VersionError(message, "ask the farm's operator to upgrade the server")


def read_only_error(name: str | None) -> AccessError:
    return AccessError(
        f"the token {name} may only read" if name else "without a token of your own, this server only reads",
        "ask the farm's operator to run `farm token create NAME`, and put what it prints in FARM_TOKEN",
        code="read-only",
    )


def too_large_error(size: str) -> InputError:
    return InputError(
        f"the request has {size} of JSON, and the server takes {MOST_BODY_BYTES >> 20} MiB",
        "send fewer distinct shapes at a time",
        code="too-large",
    )


class Session(Record):
    """Who the server takes the client for, and what the client needs to know of the farm."""

    release: str
    name: str | None  # of the token
    read_only: bool
    machine: Capabilities | None  # of a farm that builds on its own machine alone
    lease_seconds: float


class Body(Record):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a body whose schema is built late

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        """Python reads NaN and lone surrogates from JSON, and they would break every list that has them."""
        json.dumps(self.model_dump(), allow_nan=False, ensure_ascii=False).encode()
        return self


class Reference(Body):
    reference: str = Field(max_length=1000)


class JobIds(Body):
    ids: Ids


class NewBatch(Body):
    key: str = Field(min_length=1, max_length=100)
    name: str = Field(max_length=1000, pattern=r"^[^\x00]*$")
    size: int = Field(ge=1, le=MOST_JOBS_A_BATCH)


class Placed(Record):
    """An order's job or, with no id, the files to upload before it is sent again."""

    id: str | None = None
    missing: tuple[Blob, ...] = ()


class Upload(Record):
    received: int  # the offset to go on from
    is_stored: bool = False
    is_busy: bool = False  # another request with this token is sending it


class Hold(Body):
    ids: Ids = ()
    submitting: BatchId | None = None


class Pin(Body):
    pinned: bool = True


class Timings(Body):
    timings: tuple[ProfileTiming, ...] = Field(max_length=1000)


class Shapes(Body):
    observations: tuple[Observation, ...]
