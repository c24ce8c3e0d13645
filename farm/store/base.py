"""What every store does. Whatever is read from one is checked against its digest."""

import hashlib
import re
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError, InputError
from farm.host.digests import hash_file
from farm.records.spec import Blob
from farm.store.partial_files import replacing

CHUNK_BYTES = 1 << 20
TRIAL_BYTES = 32
OWNER_PREFIX = "owner-"


class DamagedBlobError(FarmError):
    code = "damaged"

    def __init__(self, blob: Blob, fault: str) -> None:
        super().__init__(
            f"the store's copy of {blob.sha256[:12]} {fault}",
            "submit the model again: what is damaged is stored or built anew",
        )
        self.blob = blob


@dataclass(frozen=True)
class Contents:
    sizes: dict[str, int]  # of the blobs, by digest
    owners: set[str]


class Store(ABC):
    @abstractmethod
    def put(self, source: Path, blob: Blob, *, may_move: bool = False) -> None:
        """Store a file, all at once or not at all. `may_move` is for one that was just hashed."""

    @abstractmethod
    def put_arriving(self, source: Path, chunks: Iterator[bytes], blob: Blob) -> None:
        """Store a file while it is still written, and perhaps move it. `chunks` raises if it is wrong."""

    @abstractmethod
    def stamp(self, blob: Blob) -> str | None:
        """A text that changes whenever the blob is written to, or None if it is not there."""

    @abstractmethod
    def delete(self, blob: Blob) -> None: ...

    @abstractmethod
    def has_owner(self, owner: str) -> bool: ...

    @abstractmethod
    def add_owner(self, owner: str) -> None: ...

    @abstractmethod
    def remove_owner(self, owner: str) -> None: ...

    @abstractmethod
    def unchecked(self, blob: Blob, start: int = 0) -> Iterator[bytes]:
        """The content from an offset on, for a reader that checks the digest itself."""

    @abstractmethod
    def _files(self) -> Mapping[str, int]:
        """The size of each file, by its name."""

    def contents(self) -> Contents:
        files = self._files()
        return Contents(
            {name: size for name, size in files.items() if re.fullmatch("[0-9a-f]{64}", name)},
            {name.removeprefix(OWNER_PREFIX) for name in files if name.startswith(OWNER_PREFIX)},
        )

    def read(self, blob: Blob) -> Iterator[bytes]:
        """The content. The last piece is held back until all of it is known to be right."""
        yield from checked(self.unchecked(blob), blob, DamagedBlobError(blob, "does not match its digest"))

    def check(self, blob: Blob) -> None:
        for _ in self.read(blob):
            pass

    def try_out(self) -> None:
        """Write, read and delete a small blob."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(secrets.token_bytes(TRIAL_BYTES))
            file.flush()
            blob = hash_file(Path(file.name))
            self.put(Path(file.name), blob)
        self.check(blob)
        self.delete(blob)

    def get(self, blob: Blob, destination: Path) -> None:
        with replacing(destination) as partial, partial.open("wb") as file:
            file.writelines(self.read(blob))


def checked(chunks: Iterator[bytes], blob: Blob, error: FarmError) -> Iterator[bytes]:
    digest, last = hashlib.sha256(), b""
    for chunk in chunks:
        digest.update(chunk)
        if last:
            yield last
        last = chunk
    if digest.hexdigest() != blob.sha256:
        raise error
    yield last


def file_chunks(path: Path, start: int = 0) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def upload_chunks(source: Path, blob: Blob) -> Iterator[bytes]:
    changed = InputError(f"{source} changed while it was being read", "submit it again once it is written")
    return checked(file_chunks(source), blob, changed)
