"""The routes that change jobs, batches and shape sets. A token changes only its own."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Request

from farm.client.routes import check_route
from farm.db import actions, submitters
from farm.db.shape_sets import ShapeSets
from farm.errors import AccessError
from farm.records import protocol
from farm.records.base import digest_of
from farm.records.capabilities import Route, flag_needing_gpu
from farm.records.orders import MissingFilesError
from farm.records.shape_request import check_set_name
from farm.records.spec import Blob
from farm.web.access import Writer
from farm.web.limits import MOST_UNFINISHED_JOBS, TooManyError
from farm.web.orders import CheckedOrder
from farm.web.reader import NotFoundError, Reader, TheReader, as_not_found

router = APIRouter()


def _own_job(reader: TheReader, writer: Writer, job: str) -> str:
    with as_not_found():
        job_id = reader.backend.find_job(job)
    _require_own(f"job {job_id}", submitters.of_job(reader.database, job_id), writer)
    return job_id


async def _receipt(
    request: Request, writer: Writer, key: Annotated[str, Header(alias=protocol.KEY_HEADER)] = ""
) -> str | None:
    return digest_of(writer, request.method, request.scope["path"], key) if key else None


OwnJob = Annotated[str, Depends(_own_job)]
Receipt = Annotated[str | None, Depends(_receipt)]
HoldId = Annotated[str, Path(pattern=r"^[0-9a-f]{1,32}$")]


@router.post("/jobs")
def place_order(reader: TheReader, writer: Writer, order: CheckedOrder) -> protocol.Placed:
    """Make a job, or list the files to upload first. The same order again gives the same job."""
    backend = reader.backend
    flag = flag_needing_gpu(order.spec.graph.precision, order.spec.verify.mode)
    check_route(backend.machine, Route.of(order.spec), flag, is_here=False)
    if order.batch:
        _require_own_batch(reader, order.batch, writer)

    def supply(needed: Sequence[Blob]) -> list[Blob]:
        if submitters.unfinished_jobs(reader.database, writer) >= MOST_UNFINISHED_JOBS:
            raise TooManyError(
                f"{writer} has {MOST_UNFINISHED_JOBS:,} unfinished jobs, which is the limit",
                "let some end, or cancel them: `farm jobs --mine` lists them",
                code="quota",
            )
        return backend.archive.lacking(needed)

    try:
        return protocol.Placed(id=backend.intake().take(order, writer, supply))
    except MissingFilesError as error:
        return protocol.Placed(missing=tuple(error.blobs))


@router.post("/batches")
def create_batch(reader: TheReader, writer: Writer, batch: protocol.NewBatch) -> str:
    return actions.create_batch(reader.database, batch.name, batch.size, writer, batch.key)


@router.post("/jobs/{job:name}/cancel")
def cancel(reader: TheReader, job_id: OwnJob, receipt: Receipt) -> bool:
    """False means that the job had ended."""
    return reader.backend.cancel(job_id, receipt)


@router.post("/jobs/{job:name}/retry")
def retry(reader: TheReader, job_id: OwnJob, receipt: Receipt) -> None:
    reader.backend.retry(job_id, receipt)


@router.put("/jobs/{job:name}/pin")
def set_pinned(reader: TheReader, job_id: OwnJob, pin: protocol.Pin) -> None:
    reader.backend.set_pinned(job_id, pin.pinned)


@router.put("/jobs/{job:name}/timings")
def record_timings(reader: TheReader, job_id: OwnJob, measured: protocol.Timings) -> None:
    reader.backend.record_timings(job_id, measured.timings)


@router.put("/holds/{hold}")
def renew_hold(reader: TheReader, writer: Writer, hold: HoldId, wanted: protocol.Hold) -> None:
    """For two leases, keep `farm gc` off jobs that are waited for, or off a batch that is being filled."""
    if wanted.submitting:
        _require_own_batch(reader, wanted.submitting, writer)
    reader.backend.renew_hold(digest_of(writer, hold), wanted.ids, wanted.submitting)


@router.delete("/holds/{hold}")
def release_hold(reader: TheReader, writer: Writer, hold: HoldId) -> None:
    reader.backend.release_hold(digest_of(writer, hold))


@router.post("/shape-sets/{name:name}")
def add_shapes(
    reader: TheReader, writer: Writer, receipt: Receipt, name: str, shapes: protocol.Shapes
) -> None:
    """Anybody who may write can add to a set, since several services may record into one."""
    ShapeSets(reader.database, writer, receipt).add(name, shapes.observations)


@router.delete("/shape-sets/{name:name}")
def remove_shape_set(reader: TheReader, writer: Writer, receipt: Receipt, name: str) -> None:
    if makers := submitters.of_shape_set(reader.database, check_set_name(name)):
        _require_own(f"the shape set {name}", makers, writer)
    with as_not_found():
        ShapeSets(reader.database, writer, receipt).remove(name)


def _require_own_batch(reader: Reader, batch_id: str, writer: str) -> None:
    _require_own(batch_id, submitters.of_batch(reader.database, batch_id), writer)


def _require_own(what: str, found: list[str | None], writer: str) -> None:
    if not found:
        raise NotFoundError(f"there is no {what}", "`farm gc` may have removed it: submit it again")
    if found != [writer]:
        raise AccessError(
            f"{what} belongs to {found[0] or 'the operator'}, and the token {writer} changes only its own",
            "ask them or the farm's operator; `farm submit --repeat JOB` makes a job of your own",
            code="not-yours",
        )
