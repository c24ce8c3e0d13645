"""What the farm says of its jobs and workers. `--json` prints these."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from farm.records.base import Record
from farm.records.capabilities import Capabilities
from farm.records.results import Artifact, BuildResult, Failure, ProfileTiming

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
BatchState = Literal["running", "succeeded", "failed", "cancelled", "incomplete"]
_Word = Annotated[str | None, Field(max_length=200, pattern=r"^[^\x00]*$")]


class StageTiming(Record):
    name: str
    seconds: float | None = None  # None while it runs


class AttemptReport(Record):
    number: int
    worker: str
    started_at: datetime
    finished_at: datetime | None
    outcome: Literal["succeeded", "failed", "cancelled"] | None
    error: Failure | None
    stages: tuple[StageTiming, ...]


class JobStatus(Record):
    """The part of a job that changes while it runs, which is cheap to ask for."""

    id: str
    name: str
    state: State
    target: str
    cached: bool
    stage: str | None
    seconds: float  # since it was submitted, until it ended, less the time that it lay ended before a retry

    @property
    def is_done(self) -> bool:
        return self.state not in ("queued", "running")


class JobReport(BuildResult, JobStatus):
    attempts: int
    error: Failure | None
    waiting: str | None  # why a queued job has not started, if that is more than its place in the queue
    artifacts: tuple[Artifact, ...]
    source: str
    batch: str | None
    build: int  # jobs that shared work have the same
    priority: int
    pinned: bool
    created_at: datetime
    finished_at: datetime | None
    history: tuple[AttemptReport, ...]
    timings: tuple[ProfileTiming, ...]
    submitter: str | None = None  # a token's name, or "local:USER" for a client that has the database
    pauses: tuple[tuple[datetime, datetime], ...] = ()  # for each retry: when it had ended, and the retry


class JobSearch(Record):
    """Which jobs to list, the newest first."""

    state: State | Literal["cached"] | None = None
    name: _Word = None
    target: _Word = None
    submitter: _Word = None
    search: _Word = None
    limit: int = Field(default=20, ge=1, le=10_000)
    offset: int = Field(default=0, ge=0, le=10**10)


class BatchSummary(Record):
    id: str
    name: str
    created_at: datetime
    state: BatchState
    size: int
    # By state, adding up to `size`. Those from the cache count as "cached", not as "succeeded". Those that
    # were not queued count as "submitting" while the submitter lives, and as "missing" from then on.
    jobs: dict[str, int]
    removed: int  # how many of them `farm gc` has removed
    submitter: str | None = None


class WorkerReport(Record):
    name: str
    offer: Capabilities  # what it can build
    targets: tuple[str, ...]
    slots: int
    running: int
    draining: bool
    started_at: datetime
    fault: str | None = None  # why it takes no jobs for now

    @property
    def state(self) -> Literal["active", "sick", "draining"]:
        return "draining" if self.draining else "sick" if self.fault else "active"
