"""The store together with the database's record of it: what is kept, and whether it is still whole."""

import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.db import blobs, reserve
from farm.db.database import Database
from farm.errors import UnreachableError
from farm.host.digests import FRESH_SECONDS
from farm.records.spec import Blob
from farm.settings import Settings
from farm.store import DamagedBlobError, FolderStore, open_store
from farm.store.ownership import Ownership


class Archive:
    """Opening one raises an UnreachableError with the code "wrong-store" if the two do not match."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.store = open_store(settings)
        self.ownership = Ownership(database, self.store)
        self._is_local = settings.is_embedded
        self.ownership.check()

    def keep(self, files: Mapping[Path, Blob], *, may_move: bool = False) -> None:
        """Upload the files that the store lacks, or holds in a state that nobody has checked."""
        self.ownership.check(to_write=True)
        reserve.set_aside(self.database)
        known = blobs.hold(self.database, files.values())
        uploaded: dict[str, str | None] = {}
        try:
            for path, blob in files.items():
                stamp = known[blob.sha256]
                if blob.sha256 not in uploaded and (stamp is None or stamp != self.store.stamp(blob)):
                    if path.exists() or not may_move:  # an earlier try may have moved it
                        self.store.put(path, blob, may_move=may_move)
                    uploaded[blob.sha256] = self.store.stamp(blob)
        except BaseException:
            if not may_move:  # of a file that was moved, the store has the only copy for the next try
                with suppress(UnreachableError):
                    blobs.give_up(self.database, known)
            raise
        if uploaded:
            blobs.set_stamps(self.database, uploaded)

    def keep_arriving(self, source: Path, chunks: Iterator[bytes], blob: Blob) -> None:
        """Store an upload as it comes in. `chunks` raises before its end if the content is wrong."""
        self.ownership.check(to_write=True)
        reserve.set_aside(self.database)
        blobs.hold(self.database, [blob])
        self.store.put_arriving(source, chunks, blob)
        blobs.confirm(self.database, blob, self.store.stamp(blob))

    def lacking(self, wanted: Collection[Blob]) -> list[Blob]:
        """Those that the store does not hold whole, at that size. The others are kept from `farm gc`."""
        sizes = blobs.sizes(self.database, wanted)
        known = [blob for blob in wanted if sizes.get(blob.sha256) == blob.bytes]
        blobs.hold(self.database, known)
        whole = set(known if self.are_whole(known) else (blob for blob in known if self.are_whole([blob])))
        return [blob for blob in wanted if blob not in whole]

    def are_whole(self, wanted: Iterable[Blob]) -> bool:
        """Read only the blobs that were written to since they were last checked."""
        wanted = list(wanted)
        known = blobs.stamps(self.database, wanted)
        try:
            with self.noting_damage():
                for blob in wanted:
                    stamp = self.store.stamp(blob)
                    if stamp is None or stamp != known.get(blob.sha256):
                        self.store.check(blob)
                        blobs.set_stamps(self.database, {blob.sha256: stamp})
        except DamagedBlobError:
            return False
        return True

    def fresh_path(self, blob: Blob) -> Path | None:
        """Where a blob lies that need not be hashed again: it is local, new, and not written to since."""
        if not (self._is_local and isinstance(self.store, FolderStore)):
            return None
        stamp, path = self.store.stamp(blob), self.store.path(blob)
        is_unchanged = stamp is not None and stamp == blobs.stamps(self.database, [blob]).get(blob.sha256)
        return path if is_unchanged and time.time() - path.stat().st_mtime < FRESH_SECONDS else None

    def copy_out(self, blob: Blob, destination: Path) -> None:
        with suppress(FileNotFoundError):  # `farm gc` took it, as the read below will say
            if path := self.fresh_path(blob):
                shutil.copyfile(path, destination)
                if self.fresh_path(blob):
                    return
        with self.noting_damage(), destination.open("wb") as file:
            file.writelines(self.store.read(blob))

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedBlobError as error:
            self.ownership.check()  # a store that was unmounted has lost nothing
            blobs.mark_damaged(self.database, error.blob)
            raise
