"""What `farm gc` removes. Jobs share builds and builds share blobs, so each goes with its last user."""

from collections import Counter
from dataclasses import dataclass, field, replace

from farm.client.direct import DirectBackend
from farm.db import garbage, holds, reserve
from farm.db.connections import Connections
from farm.records.base import Record
from farm.records.spec import Blob
from farm.store import FolderStore, open_store
from farm.store.growing import drop_idle_uploads
from farm.store.partial_files import ABANDONED_SECONDS

_JOBS_A_STEP = 20


class Collection(Record):
    dry_run: bool
    jobs: tuple[str, ...]
    blobs: int
    freed_bytes: int
    kept_bytes: int


@dataclass
class _Step:
    """What is removed together. Each step frees room on the disk, which a full one needs for the next."""

    jobs: list[str] = field(default_factory=list)
    builds: list[int] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)


class _Sweep:
    """Counts of users, which show what the removal of each further job would free."""

    def __init__(self, inventory: garbage.Inventory) -> None:
        self._inventory = inventory
        self._build_users = Counter(build for job in inventory.jobs for build in job.builds)
        self._build_users.update(inventory.live_builds)
        self._blob_users = Counter(blob for owned in inventory.blobs_of_builds.values() for blob in owned)
        self._blob_users.update(inventory.kept)
        self.steps = [_Step()]
        self.needed_bytes = sum(inventory.sizes.values())
        for sha256 in inventory.sizes.keys() - self._blob_users.keys():
            self._drop_blob(sha256)
        self.steps.append(_Step())
        for build in inventory.blobs_of_builds.keys() - self._build_users.keys():
            self._drop_build(build)

    def drop_job(self, job: garbage.JobUse) -> None:
        if len(self.steps[-1].jobs) == _JOBS_A_STEP:
            self.steps.append(_Step())
        self.steps[-1].jobs.append(job.id)
        for build in job.builds:
            self._build_users[build] -= 1
            if not self._build_users[build]:
                self._drop_build(build)

    def _drop_build(self, build: int) -> None:
        self.steps[-1].builds.append(build)
        for sha256 in self._inventory.blobs_of_builds.get(build, ()):
            self._blob_users[sha256] -= 1
            if not self._blob_users[sha256] and sha256 in self._inventory.sizes:
                self._drop_blob(sha256)

    def _drop_blob(self, sha256: str) -> None:
        # One that is held stays for now, but no job is to go in its place.
        self.needed_bytes -= self._inventory.sizes[sha256]
        if sha256 not in self._inventory.held:
            self.steps[-1].blobs.append(Blob(sha256=sha256, bytes=self._inventory.sizes[sha256]))


def collect_garbage(
    backend: DirectBackend, older_than: float | None, max_bytes: int | None, dry_run: bool
) -> Collection:
    if not dry_run and isinstance(store := open_store(backend.settings), FolderStore):
        store.drop_partial_files(ABANDONED_SECONDS)  # first, since it frees room without the database
    if not dry_run:
        drop_idle_uploads(backend.settings.home)
    with reserve.lent(Connections(backend.settings)):
        stored = backend.archive.ownership.check_sole().sizes
        inventory = garbage.take_inventory(backend.database)
        # What never arrived, or was lost, takes no room.
        inventory = replace(inventory, sizes={sha256: stored.get(sha256, 0) for sha256 in inventory.sizes})
        steps = _choose(inventory, older_than, max_bytes).steps
        if not dry_run:
            steps = [_carry_out(backend, step) for step in steps]
            garbage.delete_empty_batches(backend.database)
            holds.drop_lapsed(backend.database)
    freed = [blob.bytes for step in steps for blob in step.blobs if blob.sha256 in stored]
    return Collection(
        dry_run=dry_run,
        jobs=tuple(job_id for step in steps for job_id in step.jobs),
        blobs=len(freed),
        freed_bytes=sum(freed),
        kept_bytes=sum(inventory.sizes.values()) - sum(freed),
    )


def _carry_out(backend: DirectBackend, step: _Step) -> _Step:
    """Returns the step without the jobs and blobs that have come to be needed."""
    database, store = backend.database, backend.archive.store
    job_ids = garbage.delete_jobs(database, step.jobs) if step.jobs else []
    garbage.delete_builds(database, step.builds)
    freed = [blob for blob in step.blobs if garbage.delete_blob(database, blob, store.delete)]
    return _Step(job_ids, step.builds, freed)


def _choose(inventory: garbage.Inventory, older_than: float | None, max_bytes: int | None) -> _Sweep:
    sweep = _Sweep(inventory)
    younger = []
    for job in inventory.jobs:
        if job.age is not None and older_than is not None and job.age >= older_than:
            sweep.drop_job(job)
        else:
            younger.append(job)
    # For size, a build goes by its latest use, and only if all its jobs can: fewer would free nothing.
    last_use = {job.builds[0]: order for order, job in enumerate(younger)}
    needed = {job.builds[0] for job in younger if job.age is None}
    for job in sorted(younger, key=lambda job: last_use[job.builds[0]]):
        if max_bytes is not None and sweep.needed_bytes > max_bytes and job.builds[0] not in needed:
            sweep.drop_job(job)
    return sweep
