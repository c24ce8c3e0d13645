"""Files on their way in. Each waits in the server's home until it is whole and its digest is right."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi import Path as InPath
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from farm.client.direct import DirectBackend
from farm.errors import InputError, UnreachableError, on_os_error
from farm.host import locks
from farm.records.base import digest_of
from farm.records.protocol import Upload
from farm.records.spec import Blob
from farm.store.base import CHUNK_BYTES, checked
from farm.store.growing import UPLOADS_FOLDER, CutShortError, GrowingFile, drop_idle_uploads
from farm.units import format_size
from farm.web.access import Writer
from farm.web.limits import UPLOADS_AT_ONCE

router = APIRouter()
_SPARE_BYTES = 64 << 20  # that an upload leaves free, since a database may share the disk
_ROOM_HINT = "ask the farm's operator to make room under the server's FARM_HOME"

Digest = Annotated[str, InPath(pattern=r"^[0-9a-f]{64}$")]
Offset = Annotated[int, Query(ge=0, lt=2**62)]


def check_size(name: str, size: int, most: int) -> None:
    if size > most:
        raise InputError(
            f"{name:.200} has {format_size(size)}, and the server takes files of up to {format_size(most)}",
            "ask the farm's operator to raise FARM_MAX_UPLOAD",
            code="too-large",
        )


class Uploads:
    """Each token has its own part of a file, so that nobody can spoil another's."""

    def __init__(self, backend: DirectBackend) -> None:
        self._backend = backend
        self._folder = backend.settings.home / UPLOADS_FOLDER
        self._under_way: Counter[str] = Counter()

    def state(self, writer: str, blob: Blob) -> Upload:
        check_size("the file", blob.bytes, self._backend.settings.max_upload)
        if not self._backend.archive.lacking([blob]):
            return Upload(received=blob.bytes, is_stored=True)
        path, received = self._path(writer, blob), 0
        with self._plain_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            drop_idle_uploads(self._backend.settings.home)
            with suppress(FileNotFoundError):
                received = path.stat().st_size
            if (free := shutil.disk_usage(self._folder).free) < blob.bytes - received + _SPARE_BYTES:
                lacks = f"the server has {format_size(free)} free, too little for {format_size(blob.bytes)}"
                raise UnreachableError(lacks, _ROOM_HINT, code="store")
            return Upload(received=received, is_busy=self._is_crowded(writer) or locks.is_held(path))

    async def receive(self, writer: str, blob: Blob, offset: int, request: Request) -> Upload:
        state = await run_in_threadpool(self.state, writer, blob)
        if state.is_stored or state.is_busy or self._is_crowded(writer):
            return state.model_copy(update={"is_busy": not state.is_stored})
        with self._plain_errors():
            if (file := GrowingFile.open(self._path(writer, blob))) is None:
                return Upload(received=state.received, is_busy=True)
        self._under_way[writer] += 1
        try:
            with file:
                if file.size != offset:
                    return Upload(received=file.size)
                return await self._fill(file, blob, request)
        finally:
            self._under_way[writer] -= 1

    async def _fill(self, file: GrowingFile, blob: Blob, request: Request) -> Upload:
        left = blob.bytes - file.size
        is_last_piece = int(request.headers.get("content-length", left)) >= left
        with ThreadPoolExecutor(1) as thread:
            # It hashes and stores what has come, while more comes.
            storing = asyncio.wrap_future(thread.submit(lambda: is_last_piece and self._store(file, blob)))
            try:
                async for pieces in _in_runs(request.stream()):
                    if file.size + sum(map(len, pieces)) > blob.bytes:
                        raise InputError(
                            f"the upload has more than its {blob.bytes:,} bytes", "give the file's true size"
                        )
                    await run_in_threadpool(self._append, file, pieces)
            finally:
                file.stop()
                await asyncio.wait([storing])
                storing.exception()  # an error of the request itself is the one to report
        return Upload(received=file.size, is_stored=storing.result())

    def _append(self, file: GrowingFile, pieces: list[bytes]) -> None:
        with self._plain_errors():
            file.append(*pieces)

    def _store(self, file: GrowingFile, blob: Blob) -> bool:
        wrong = InputError(
            f"what was sent does not have the digest {blob.sha256[:12]}",
            "send the file again from its start",
            code="wrong-digest",
        )
        try:
            self._backend.archive.keep_arriving(
                file.path, checked(file.chunks(blob.bytes), blob, wrong), blob
            )
        except CutShortError:
            return False
        except InputError as error:
            if error.code == wrong.code:
                file.path.unlink()
            raise
        file.path.unlink(missing_ok=True)
        return True

    def _path(self, writer: str, blob: Blob) -> Path:
        return self._folder / digest_of(writer, blob)

    def _is_crowded(self, writer: str) -> bool:
        counts = self._under_way.copy()
        return counts[writer] >= UPLOADS_AT_ONCE or counts.total() >= 2 * UPLOADS_AT_ONCE

    def _plain_errors(self) -> AbstractContextManager[None]:
        return on_os_error("the server cannot keep the upload", _ROOM_HINT, UnreachableError)


async def _in_runs(stream: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """Enough at a time to be worth a thread. If the client goes, what it had sent is kept."""
    pieces: list[bytes] = []
    size = 0
    with suppress(ClientDisconnect):
        async for piece in stream:
            pieces.append(piece)
            if (size := size + len(piece)) >= 2 * CHUNK_BYTES:
                yield pieces
                pieces, size = [], 0
    yield pieces


async def _uploads_of(request: Request) -> Uploads:
    found: Uploads = request.app.state.uploads
    return found


async def _blob(sha256: Digest, size: Annotated[int, Query(alias="bytes", ge=0, lt=2**62)]) -> Blob:
    return Blob(sha256=sha256, bytes=size)


TheUploads = Annotated[Uploads, Depends(_uploads_of)]
TheBlob = Annotated[Blob, Depends(_blob)]


@router.get("/uploads/{sha256}")
def get_upload(uploads: TheUploads, writer: Writer, blob: TheBlob) -> Upload:
    """How much of the file has come."""
    return uploads.state(writer, blob)


@router.put("/uploads/{sha256}")
async def upload(
    request: Request, uploads: TheUploads, writer: Writer, blob: TheBlob, offset: Offset = 0
) -> Upload:
    """The body is the file from `offset` on. It is taken only if `offset` is what has been received."""
    return await uploads.receive(writer, blob, offset, request)
