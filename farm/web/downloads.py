"""Files on their way out."""

import itertools
import logging
from collections.abc import Iterator
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from starlette.types import Send

from farm.client.fetching import file_name, require_engine
from farm.db import blobs
from farm.errors import AccessError, FarmError, InputError, JobFailedError
from farm.web.access import TheCaller
from farm.web.reader import NotFoundError, TheReader, downloads_of
from farm.web.uploads import Digest, Offset

router = APIRouter()


class _Download(StreamingResponse):
    def __init__(self, request: Request, chunks: Iterator[bytes], size: int, name: str) -> None:
        first = next(chunks, b"")  # a fault that shows by now can still be answered as one
        saved_as = quote(file_name(name))
        headers = {
            "Content-Length": str(size),
            "Content-Disposition": f"attachment; filename=\"{saved_as}\"; filename*=UTF-8''{saved_as}",
        }
        body = () if request.state.is_head else itertools.chain([first], chunks)
        super().__init__(body, headers=headers, media_type="application/octet-stream")

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except FarmError as error:
            # The status has gone out. The connection now closes short of its length, which clients notice.
            logging.getLogger("uvicorn.error").error("a download was cut short: %s", error.message)


@router.get("/jobs/{job:name}/files/{name:name}", response_class=StreamingResponse)
def download(request: Request, reader: TheReader, job: str, name: str) -> StreamingResponse:
    report = reader.job(job)
    offered = {artifact.name: artifact for artifact in downloads_of(report)}
    if name not in offered:
        try:
            require_engine(report)
        except JobFailedError as error:
            raise NotFoundError(error.message, error.hint, code=error.code) from None
        raise NotFoundError(f"job {report.id} has no file {name}", f"it has {', '.join(offered)}")
    return _Download(request, reader.backend.archive.store.read(offered[name]), offered[name].bytes, name)


@router.get("/blobs/{sha256}", response_class=StreamingResponse)
def download_blob(
    request: Request,
    reader: TheReader,
    caller: TheCaller,
    sha256: Digest,
    offset: Offset = 0,
    check: bool = False,
) -> StreamingResponse:
    """A job's file from `offset` on. The client checks its digest, and with `check` the server does too."""
    if (found := blobs.find(reader.database, sha256)) is None:
        raise NotFoundError(
            f"no job has the file {sha256[:12]}", "`farm gc` may have removed it: submit it again"
        )
    (blob, is_offered), archive = found, reader.backend.archive
    if not (is_offered or caller.name):
        raise AccessError(
            "a job's model, its samples and an engine that failed its check need a token of your own",
            "ask the farm's operator to run `farm token create NAME --read-only`",
        )
    if offset > blob.bytes:
        raise InputError(f"the file has only {blob.bytes:,} bytes", "correct the offset")
    with archive.noting_damage():
        if check or not archive.are_whole([blob]):
            archive.store.check(blob)
        return _Download(request, archive.store.unchecked(blob, offset), blob.bytes - offset, sha256)
