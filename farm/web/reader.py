"""The farm as the server sees it. Unlike the client's calls, these never wake the local pool."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Literal

from fastapi import Depends, Query, Request
from pydantic import BaseModel, Field

from farm.client.direct import DirectBackend
from farm.client.fetching import without_first_graph
from farm.db import batches, overview, queries
from farm.db.shape_sets import ShapeSets
from farm.errors import InputError
from farm.records.reports import BatchSummary, JobReport, State
from farm.records.results import Artifact
from farm.records.shape_request import Observation
from farm.records.targets import Target


class NotFoundError(InputError):
    code = "not-found"


class Paging(BaseModel):
    page: int = Field(default=1, ge=1, le=1_000_000)
    limit: int = Field(default=20, ge=1, le=500)

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.limit


class StateFilter(Paging):
    state: State | Literal["cached", ""] = ""  # a form sends an empty field for "any"


class JobFilter(StateFilter):
    name: str = Field(default="", max_length=200, pattern=r"^[^\x00]*$")
    target: str = Field(default="", max_length=50)
    submitter: str = Field(default="", max_length=200, pattern=r"^[^\x00]*$")
    search: str = Field(default="", max_length=200, pattern=r"^[^\x00]*$")


class Reader:
    def __init__(self, backend: DirectBackend) -> None:
        self.backend = backend
        self.database = backend.database
        self.shape_sets = ShapeSets(self.database)
        # A job's spec never changes, can hold many shapes, and is wanted at each refresh of its page.
        self.asked = lru_cache(maxsize=4)(backend.asked)

    def job(self, reference: str) -> JobReport:
        with as_not_found():
            return self.reports([self.backend.find_job(reference)])[0]

    def reports(self, job_ids: Sequence[str]) -> list[JobReport]:
        return self.backend.reports(job_ids, wake_pool=False)

    def jobs(self, wanted: JobFilter, extra: int = 0) -> list[JobReport]:
        """A page of jobs. One `extra` tells whether another page follows."""
        found = queries.list_jobs(
            self.database,
            state=wanted.state,
            name=wanted.name,
            target=str(Target.parse(wanted.target)) if wanted.target else None,
            submitter=wanted.submitter,
            search=wanted.search.strip(),
            limit=wanted.limit + extra,
            offset=wanted.offset,
        )
        return self.reports(found)

    def batch(self, reference: str) -> BatchSummary:
        with as_not_found():
            return batches.summary(self.database, self.backend.find_batch(reference))

    def jobs_in_batch(self, batch_id: str, wanted: StateFilter, extra: int = 0) -> list[JobReport]:
        state, limit = wanted.state or None, wanted.limit + extra
        return self.reports(overview.jobs_in_batch(self.database, batch_id, state, limit, wanted.offset))

    def shape_set(self, name: str) -> tuple[Observation, ...]:
        with as_not_found():
            return self.shape_sets.read(name)


def downloads_of(report: JobReport) -> list[Artifact]:
    """An engine that failed its check is not offered. Its graph and its reproducer are."""
    is_good = report.state == "succeeded"
    return [a for a in without_first_graph(report) if is_good or a.kind in ("onnx", "reproducer")]


async def _reader_of(request: Request) -> Reader:
    reader: Reader = request.app.state.reader
    return reader


@contextmanager
def as_not_found() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise NotFoundError(error.message, error.hint) from None


TheReader = Annotated[Reader, Depends(_reader_of)]
LogPosition = Annotated[int, Query(ge=0, lt=2**63)]
PageQuery = Annotated[Paging, Query()]
StateQuery = Annotated[StateFilter, Query()]
JobQuery = Annotated[JobFilter, Query()]
