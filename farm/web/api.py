"""The JSON API. A job is what `farm status --json` prints."""

from fastapi import APIRouter

from farm.db import batches, overview, queries, registry
from farm.db.shape_sets import ShapeSetSummary
from farm.records.base import Record
from farm.records.reports import BatchSummary, JobReport, WorkerReport
from farm.records.shape_request import Observation
from farm.web.reader import JobQuery, LogPosition, PageQuery, StateQuery, TheReader

router = APIRouter()


class LogPiece(Record):
    log: str
    position: int  # the next request's `after`


@router.get("/overview")
def get_overview(reader: TheReader) -> overview.Overview:
    return overview.read_overview(reader.database)


@router.get("/workers")
def list_workers(reader: TheReader) -> list[WorkerReport]:
    return registry.live_workers(reader.database)


@router.get("/jobs")
def list_jobs(reader: TheReader, wanted: JobQuery) -> list[JobReport]:
    """The newest first. A `*` in the name stands for any text. `search` is the dashboard's."""
    return reader.jobs(wanted)


@router.get("/jobs/{job:name}/log")
def get_log(reader: TheReader, job: str, after: LogPosition = 0) -> LogPiece:
    text, position = queries.log_after(reader.database, reader.job(job).id, after)
    return LogPiece(log=text, position=position)


@router.get("/jobs/{job:name}/shapes")
def get_collected_shapes(reader: TheReader, job: str) -> tuple[Observation, ...]:
    return reader.asked(reader.job(job).id).spec.shapes.observations


@router.get("/jobs/{job:name}")
def get_job(reader: TheReader, job: str) -> JobReport:
    return reader.job(job)


@router.get("/batches")
def list_batches(reader: TheReader, paging: PageQuery) -> list[BatchSummary]:
    return batches.latest(reader.database, paging.limit, paging.offset)


@router.get("/batches/{batch}")
def get_batch(reader: TheReader, batch: str) -> BatchSummary:
    return reader.batch(batch)


@router.get("/batches/{batch}/jobs")
def list_jobs_of_batch(reader: TheReader, batch: str, wanted: StateQuery) -> list[JobReport]:
    return reader.jobs_in_batch(reader.batch(batch).id, wanted)


@router.get("/shape-sets")
def list_shape_sets(reader: TheReader) -> list[ShapeSetSummary]:
    return reader.shape_sets.list()


@router.get("/shape-sets/{name:name}")
def get_shape_set(reader: TheReader, name: str) -> tuple[Observation, ...]:
    return reader.shape_set(name)
