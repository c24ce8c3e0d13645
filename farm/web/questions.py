"""What a client reads beyond the dashboard's own API."""

from collections.abc import Sequence

from fastapi import APIRouter

from farm import __version__
from farm.records import protocol
from farm.records.orders import Asked, DryRun
from farm.records.reports import JobReport, JobSearch, JobStatus
from farm.web.access import Caller, TheCaller
from farm.web.orders import CheckedOrder
from farm.web.reader import Reader, TheReader

router = APIRouter()


class SentSearch(JobSearch, protocol.Body):
    pass


@router.get("/session")
def get_session(reader: TheReader, caller: TheCaller) -> protocol.Session:
    return protocol.Session(
        release=__version__,
        name=caller.name,
        read_only=caller.read_only,
        machine=reader.backend.machine,
        lease_seconds=reader.backend.lease_seconds,
    )


@router.get("/jobs/{job:name}/asked", response_model_exclude_defaults=True)
def get_asked(reader: TheReader, job: str) -> Asked:
    return reader.asked(reader.job(job).id)


@router.get("/batches/{batch}/ids")
def list_ids_of_batch(reader: TheReader, batch: str) -> list[str]:
    return reader.backend.jobs_of(reader.batch(batch).id)


@router.post("/queries/job")
def find_job(reader: TheReader, wanted: protocol.Reference) -> str:
    return reader.backend.find_job(wanted.reference)


@router.post("/queries/batch")
def find_batch(reader: TheReader, wanted: protocol.Reference) -> str | None:
    return reader.backend.batch_named(wanted.reference)


@router.post("/queries/jobs")
def find_jobs(reader: TheReader, wanted: SentSearch) -> list[str]:
    return reader.backend.list_jobs(wanted)


@router.post("/queries/statuses")
def get_statuses(reader: TheReader, caller: TheCaller, jobs: protocol.JobIds) -> list[JobStatus]:
    found = reader.backend.statuses(jobs.ids)
    _wake_pool(reader, caller, found)
    return found


@router.post("/queries/reports")
def get_reports(reader: TheReader, caller: TheCaller, jobs: protocol.JobIds) -> list[JobReport]:
    found = reader.reports(jobs.ids)
    _wake_pool(reader, caller, found)
    return found


@router.post("/queries/waiting")
def explain_waiting(reader: TheReader, jobs: protocol.JobIds) -> dict[str, str]:
    return reader.backend.why_waiting(jobs.ids)


@router.post("/queries/dry-run")
def predict(reader: TheReader, order: CheckedOrder) -> DryRun:
    return reader.backend.predict(order)


def _wake_pool(reader: Reader, caller: Caller, statuses: Sequence[JobStatus]) -> None:
    """As any command does that sees an unfinished job, but not for one who may only read."""
    if not (caller.read_only or caller.is_browser or all(status.is_done for status in statuses)):
        reader.backend.keep_going()
