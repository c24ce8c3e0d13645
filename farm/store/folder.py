"""A store in a folder, which machines may share."""

import contextlib
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from farm.errors import UnreachableError
from farm.host.digests import FileMemory
from farm.records.spec import Blob
from farm.store.base import OWNER_PREFIX, DamagedBlobError, Store, file_chunks, upload_chunks
from farm.store.partial_files import drop_abandoned, replacing

_SUBFOLDERS = "[0-9a-f][0-9a-f]"


class FolderStore(Store):
    def __init__(self, folder: Path, memory: FileMemory | None = None) -> None:
        self.folder = folder
        self._memory = memory

    def __str__(self) -> str:
        return str(self.folder)

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256[:2] / blob.sha256

    def put(self, source: Path, blob: Blob, *, may_move: bool = False) -> None:
        with self._plain_errors(), replacing(self.path(blob)) as partial:
            drop_abandoned(partial.parent)  # an earlier try at this blob may hold the room for it
            if may_move and source.stat().st_dev == partial.parent.stat().st_dev:
                with contextlib.suppress(OSError):  # two mounts of one disk
                    source.replace(partial)
                    return
            if self._memory and self._memory.has_just_hashed(source, blob):
                shutil.copyfile(source, partial)
                if self._memory.has_just_hashed(source, blob):
                    return
            with partial.open("wb") as file:
                file.writelines(upload_chunks(source, blob))

    def put_arriving(self, source: Path, chunks: Iterator[bytes], blob: Blob) -> None:
        with self._plain_errors(), replacing(self.path(blob)) as partial:
            drop_abandoned(partial.parent)
            try:
                partial.hardlink_to(source)
            except OSError:  # it is on another disk
                with partial.open("wb") as file:
                    file.writelines(chunks)
            else:
                deque(chunks, maxlen=0)
                source.unlink()  # before the stamp is taken, which this changes

    def stamp(self, blob: Blob) -> str | None:
        with self._plain_errors():
            try:
                status = self.path(blob).stat()
            except FileNotFoundError:
                return None
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"

    def delete(self, blob: Blob) -> None:
        with self._plain_errors():
            self.path(blob).unlink(missing_ok=True)

    def has_owner(self, owner: str) -> bool:
        with self._plain_errors():
            return (self.folder / f"{OWNER_PREFIX}{owner}").exists()

    def add_owner(self, owner: str) -> None:
        with self._plain_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{OWNER_PREFIX}{owner}").touch()

    def remove_owner(self, owner: str) -> None:
        with self._plain_errors():
            (self.folder / f"{OWNER_PREFIX}{owner}").unlink(missing_ok=True)

    def drop_partial_files(self, idle_seconds: float) -> None:
        """Remove what killed writers left."""
        with self._plain_errors():
            for folder in self.folder.glob(_SUBFOLDERS):
                drop_abandoned(folder, idle_seconds)

    def _files(self) -> dict[str, int]:
        sizes = {}
        with self._plain_errors():
            for path in (*self.folder.glob(f"{OWNER_PREFIX}*"), *self.folder.glob(f"{_SUBFOLDERS}/*")):
                with contextlib.suppress(FileNotFoundError):
                    sizes[path.name] = path.stat().st_size
        return sizes

    def unchecked(self, blob: Blob, start: int = 0) -> Iterator[bytes]:
        with self._plain_errors():
            try:
                yield from file_chunks(self.path(blob), start)
            except FileNotFoundError:
                raise DamagedBlobError(blob, f"is missing from {self}") from None

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnreachableError(
                f"cannot use the store {self}: {error.strerror}",
                "make room with `farm gc`, or point FARM_STORE_URL at a writable folder that has room",
                code="store",
            ) from None
