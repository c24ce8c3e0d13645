"""`Farm`, where the Python API starts."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast, get_args

from pydantic import ValidationError

from farm.client.batch import Batch
from farm.client.job import Job
from farm.client.opening import open_as_operator, open_backend
from farm.client.options import BatchRequest, Model, SubmitOptions
from farm.errors import InputError
from farm.records.reports import JobReport, JobSearch, State, WorkerReport
from farm.records.targets import Target
from farm.settings import Settings
from farm.units import parse_duration, parse_size

if TYPE_CHECKING:
    from farm.client.cleaning import Collection
    from farm.client.direct import DirectBackend
    from farm.client.doctor import Finding
    from farm.db.database import Database
    from farm.db.shape_sets import ShapeSets
    from farm.store.ownership import Adoption

MOST_JOBS_A_PAGE = 10_000


class Farm:
    """A farm: embedded, a fleet, or at a URL. An argument that is left out comes from its FARM_ variable."""

    def __init__(
        self,
        *,
        home: str | os.PathLike[str] | None = None,
        database_url: str | None = None,
        broker_url: str | None = None,
        store_url: str | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> None:
        self.settings = Settings.load(
            home=home,
            database_url=database_url,
            broker_url=broker_url,
            store_url=store_url,
            url=url,
            token=token,
        )
        self._backend = open_backend(self.settings)
        self._direct = None if self.settings.url else cast("DirectBackend", self._backend)

    def submit(self, model: Model, **options: Unpack[SubmitOptions]) -> Job:
        """Queue a build, or find it in the cache. A PyTorch module is exported first, in this process."""
        from farm.client.submission import Submission
        from farm.records.request import Entry

        with Submission(self._backend, [Entry({"model": model, **options})], is_one_job=True) as submission:
            return Job(self._backend, submission.queue()[0])

    def submit_batch(self, requests: Iterable[BatchRequest] | str | os.PathLike[str]) -> Batch:
        """Submit a farm.yaml, or mappings that each hold `model` and options. All are checked first."""
        from farm.client.submission import Submission
        from farm.records.request import Entry
        from farm.submit.batch_file import read_batch_file

        if isinstance(requests, str | os.PathLike):
            entries = read_batch_file(Path(requests))
        else:
            entries = [Entry(options, f"request {number}") for number, options in enumerate(requests, 1)]
        with Submission(self._backend, entries) as submission:
            batch_id = submission.start_batch()
            return Batch(self._backend, batch_id, submission.queue())

    def job(self, reference: str) -> Job:
        """The job with this id or unique prefix of one, or the latest with this name."""
        return Job(self._backend, self._backend.find_job(reference))

    def batch(self, reference: str) -> Batch:
        batch_id = self._backend.find_batch(reference)
        return Batch(self._backend, batch_id, self._backend.jobs_of(batch_id))

    def jobs(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        target: str | None = None,
        limit: int = 20,
        page: int = 1,
        submitter: str | None = None,
        mine: bool = False,
    ) -> list[JobReport]:
        """A page of reports, the newest first. A `*` in the name stands for any text."""
        state = state.lower() if state else None
        if state not in (None, "cached", *get_args(State)):
            raise InputError(f"{state!r} is not a state", f"use one of {', '.join(get_args(State))}")
        if not (1 <= limit <= MOST_JOBS_A_PAGE and 1 <= page <= 1_000_000):
            raise InputError(
                f"cannot list page {page} of {limit} jobs each",
                f"pages count from 1, and hold 1 to {MOST_JOBS_A_PAGE:,} jobs",
            )
        target = str(Target.parse(target)) if target else None
        if mine and submitter:
            raise InputError("--mine and --submitter each name a person", "drop one of the two")
        if mine and not (submitter := self._backend.submitter):
            raise InputError("without a token of your own, no job is yours", "set FARM_TOKEN, or drop --mine")
        wanted = {"state": state, "name": name, "target": target, "submitter": submitter}
        try:
            search = JobSearch.model_validate(wanted | {"limit": limit, "offset": (page - 1) * limit})
        except ValidationError:  # no job has such a name
            return []
        return self._backend.reports(self._backend.list_jobs(search))

    def workers(self) -> list[WorkerReport]:
        return self._backend.workers()

    def doctor(self) -> "list[Finding]":
        """Check each part of the farm. A fault comes with its fix."""
        from farm.client.doctor import examine

        return examine(self._backend)

    def gc(
        self,
        *,
        older_than: float | str | None = None,
        max_bytes: int | str | None = None,
        dry_run: bool = False,
    ) -> "Collection":
        """Remove the jobs that ended over `older_than` seconds ago, then the oldest until the store fits."""
        from farm.client.cleaning import collect_garbage

        seconds = parse_duration(older_than) if isinstance(older_than, str) else older_than
        size = parse_size(max_bytes, needs_unit=True) if isinstance(max_bytes, str) else max_bytes
        return collect_garbage(self._as_operator("`farm gc`"), seconds, size, dry_run)

    def adopt_store(self, *, force: bool = False) -> "Adoption":
        """Make the store this farm's alone, as after a move or a restore. `force` takes any store."""
        from farm.store import open_store
        from farm.store.ownership import Ownership

        backend = self._as_operator("`farm store adopt`")
        return Ownership(backend.database, open_store(backend.settings)).adopt(force=force)

    @property
    def shape_sets(self) -> "ShapeSets":
        return self._backend.shape_sets

    @property
    def database(self) -> "Database":
        return self._as_operator("the database").database

    def _as_operator(self, what: str) -> "DirectBackend":
        if self._direct is None:
            self._direct = open_as_operator(what, self.settings)
        return self._direct
