"""Files to and from the server, by digest. A transfer that breaks goes on from where it was."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from farm.client.remote.link import Link, OutageError
from farm.errors import FarmError, InputError, on_os_error
from farm.records.protocol import Upload
from farm.records.spec import Blob
from farm.store.base import CHUNK_BYTES, checked, file_chunks
from farm.store.growing import GrowingFile, drop_idle
from farm.terminal import Meter, metered

_UPLOADS_AT_ONCE = 4


class _WrongContentError(FarmError):
    code = "damaged"


def upload_all(link: Link, files: Mapping[Path, Blob]) -> None:
    stop = Event()
    with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
        try:
            list(threads.map(lambda path: _Upload(link, path, files[path], stop).run(), files))
        finally:
            stop.set()  # after Ctrl-C or an error, the others need not finish


class _Upload:
    def __init__(self, link: Link, path: Path, blob: Blob, stop: Event) -> None:
        self._link = link
        self._path = path
        self._blob = blob
        self._stop = stop
        self._address = f"/uploads/{blob.sha256}?bytes={blob.bytes}"

    def run(self) -> None:
        with metered("uploading", self._path.name, self._blob.bytes) as meter:
            while not (
                self._stop.is_set() or self._link.patiently(lambda: self._try(meter), lambda: meter.done)
            ):
                time.sleep(0.3)

    def _try(self, meter: Meter) -> bool:
        """Whether it is over."""
        if self._stop.is_set():
            return True
        state = Upload.model_validate(self._link.call("GET", self._address, is_patient=False))
        meter.start_at(state.received)
        if state.is_stored or state.is_busy:
            return state.is_stored
        start, length = state.received, {"Content-Length": str(self._blob.bytes - state.received)}
        try:
            with self._link.open(
                "PUT", f"{self._address}&offset={start}", self._chunks(start, meter), length
            ) as answer:
                return Upload.model_validate_json(answer.data).is_stored
        except InputError as error:
            if error.code != "wrong-digest":
                raise
            if start:  # the fault may lie in what an earlier try left, and that is gone now
                return False
            raise self._changed() from None

    def _chunks(self, start: int, meter: Meter) -> Iterator[bytes]:
        """They are not hashed again here, since the server checks them."""
        left = self._blob.bytes - start
        with on_os_error(f"cannot read {self._path}", "check the file"):
            for chunk in file_chunks(self._path, start):
                if self._stop.is_set():
                    raise InputError("the upload was stopped", "submit it again, and it goes on from here")
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
                meter.advance(len(chunk))
        if left:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(
            f"{self._path} changed while it was being read",
            "submit it again once it is written; --force reads it anew",
        )


def download(link: Link, blob: Blob, destination: Path, name: str) -> None:
    """What has arrived lies beside the destination, where a later call finds it."""
    drop_idle(destination.parent.glob(f".{'[0-9a-f]' * 32}.download"))
    with metered("downloading", name, blob.bytes) as meter:
        try:
            _download(link, blob, destination, meter, "")
        except _WrongContentError:
            # The server now reads its own copy first, and so finds out whether that is what is damaged.
            _download(link, blob, destination, meter, "&check=true")


def _download(link: Link, blob: Blob, destination: Path, meter: Meter, check: str) -> None:
    file = GrowingFile.open(destination.with_name(f".{blob.sha256[:32]}.download")) or GrowingFile.open(
        destination
    )
    assert file, "the destination is this call's own"
    wrong = _WrongContentError(
        f"{meter.name} does not match its digest when it arrives",
        "check the proxy and the network, and fetch it again",
    )

    def receive() -> None:
        meter.start_at(file.size)
        if file.size >= blob.bytes:
            return
        with link.open("GET", f"/blobs/{blob.sha256}?offset={file.size}{check}") as answer:
            while file.size < blob.bytes and (chunk := answer.read(CHUNK_BYTES)):
                file.append(chunk)
                meter.advance(len(chunk))
        if file.size < blob.bytes:
            raise OutageError(f"the download of {meter.name} from {link} was cut short", "fetch it again")

    with file, ThreadPoolExecutor(1) as thread:
        hashing = thread.submit(deque, checked(file.chunks(blob.bytes), blob, wrong), 0)
        try:
            link.patiently(receive, lambda: file.size)
            hashing.result()
            if file.size > blob.bytes:
                raise wrong
        except FarmError as error:
            if error.code == "damaged" or not file.size:
                file.path.unlink()
            raise
        finally:
            file.stop()
        file.path.replace(destination)
