"""The back end that has the farm's database, store and dispatcher, each opened on first use."""

import getpass
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from farm.client.backend import Backend
from farm.client.dry_run import predict
from farm.client.intake import Intake
from farm.client.lookup import Lookup
from farm.db import actions, batches, holds, queries, registry, waiting
from farm.db.database import Database
from farm.db.shape_sets import ShapeSets
from farm.dispatch import Dispatcher, open_dispatcher
from farm.dispatch.local import POOLS_FOLDER
from farm.errors import InputError, did_you_mean
from farm.records.capabilities import Capabilities, Route
from farm.records.orders import Asked, DryRun, Order
from farm.records.reports import BatchSummary, JobReport, JobSearch, JobStatus, WorkerReport
from farm.records.results import ProfileTiming
from farm.records.spec import Blob
from farm.settings import Settings
from farm.store.archive import Archive


class DirectBackend(Backend):
    outage_seconds = 20
    poll_seconds = 0.02

    def __init__(self, settings: Settings, idle_connections: int = 2) -> None:
        super().__init__(settings.for_operator("this"))
        self._idle_connections = idle_connections

    @cached_property
    def database(self) -> Database:
        return Database(self.settings, idle_connections=self._idle_connections)

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.database, self.settings)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return open_dispatcher(self.settings, lambda: self.database)

    @cached_property
    def submitter(self) -> str:
        """No token has a colon in its name."""
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = str(os.getuid())
        return f"local:{os.fsencode(user).decode(errors='replace')}"

    @property
    def machine(self) -> Capabilities | None:
        return self.dispatcher.capabilities()[0] if self.settings.is_embedded else None

    @property
    def lease_seconds(self) -> float:
        return self.settings.lease_seconds

    @property
    def shape_sets(self) -> ShapeSets:
        return ShapeSets(self.database, self.submitter)

    def workers(self) -> list[WorkerReport]:
        return registry.live_workers(self.database)

    def find_job(self, reference: str) -> str:
        if job_id := queries.find_job(self.database, reference):
            return job_id
        if self.batch_named(reference):
            raise InputError(
                f"{reference} is a batch, not one job", f"list its jobs: farm status {reference}"
            )
        recent = self.statuses(queries.list_jobs(self.database, limit=200))
        nearest = did_you_mean(reference, (status.name for status in recent))
        raise InputError(f"there is no job {reference}", f"{nearest}`farm jobs` lists them")

    def batch_named(self, reference: str) -> str | None:
        return queries.find_batch(self.database, reference)

    def list_jobs(self, wanted: JobSearch) -> list[str]:
        return queries.list_jobs(self.database, **dict(wanted))

    def jobs_of(self, batch_id: str) -> list[str]:
        return queries.jobs_of_batch(self.database, batch_id)

    def summary(self, batch_id: str) -> BatchSummary:
        return batches.summary(self.database, batch_id)

    def statuses(self, job_ids: Sequence[str]) -> list[JobStatus]:
        return queries.statuses(self.database, job_ids)

    def reports(self, job_ids: Sequence[str], *, wake_pool: bool = True) -> list[JobReport]:
        found = queries.reports(self.database, job_ids)
        live = [report.id for report in found if not report.is_done]
        if not live:
            return found
        if wake_pool:
            self.keep_going()
        reasons = self.why_waiting(live)
        return [r.model_copy(update={"waiting": reasons[r.id]}) if r.id in reasons else r for r in found]

    def why_waiting(self, job_ids: Sequence[str]) -> dict[str, str]:
        if not (routes := queries.routes_of_queued(self.database, job_ids)):
            return {}
        offers, workers = self.dispatcher.capabilities(), self.workers()
        reasons = {
            str(route): registry.why_no_worker(route, offers) or registry.why_all_are_out(route, workers)
            for route in map(Route.parse, set(routes.values()))
        }
        unserved = {job_id: reason for job_id, route in routes.items() if (reason := reasons[route])}
        when = "with the local pool, which `farm wait` starts" if self.settings.is_embedded else "on another"
        lost = {
            job_id: f"worker {worker} stopped answering during the build, which will start again {when}"
            for job_id, worker in waiting.lost_workers(self.database, routes).items()
        }
        return waiting.last_errors(self.database, routes) | lost | unserved

    def asked(self, job_id: str) -> Asked:
        return queries.asked(self.database, job_id)

    def log_after(self, job_id: str, position: int) -> tuple[str, int]:
        return queries.log_after(self.database, job_id, position)

    def copy_out(self, blob: Blob, destination: Path, name: str) -> None:
        self.archive.copy_out(blob, destination)

    def predict(self, order: Order) -> DryRun:
        return predict(self.database, self.new_lookup(), order)

    def create_batch(self, name: str, size: int) -> str:
        return actions.create_batch(self.database, name, size, self.submitter)

    def place(self, order: Order, files: Mapping[Path, Blob]) -> str:
        return self.intake().take(order, self.submitter, partial(self._keep, files))

    def cancel(self, job_id: str, receipt: str | None = None) -> bool:
        return actions.cancel(self.database, job_id, receipt)

    def retry(self, job_id: str, receipt: str | None = None) -> None:
        self.dispatcher.get_ready()
        if not actions.retry(self.database, job_id, self.settings.tries, self.dispatcher.pool, receipt):
            [status] = self.statuses([job_id])
            raise InputError(
                f"only a failed or cancelled job can be retried, and the state of {job_id} is {status.state}",
                "to build a model again, submit it with --force",
            )
        self.dispatcher.deliver(job_id)

    def set_pinned(self, job_id: str, pinned: bool) -> None:
        actions.set_pinned(self.database, job_id, pinned)

    def record_timings(self, job_id: str, timings: Sequence[ProfileTiming]) -> None:
        actions.record_timings(self.database, job_id, list(timings))

    def renew_hold(self, hold_id: str, job_ids: Sequence[str], submitting: str | None) -> None:
        holds.renew(self.database, hold_id, 2 * self.lease_seconds, job_ids, submitting)

    def release_hold(self, hold_id: str) -> None:
        holds.release(self.database, hold_id)

    def expect_orders(self) -> None:
        """A new home has nothing cached, so its pool may as well load while the entries are checked."""
        if self.settings.is_embedded and not (self.settings.home / POOLS_FOLDER).exists():
            self.dispatcher.get_ready()

    def keep_going(self) -> None:
        self.dispatcher.keep_going()

    def new_lookup(self) -> Lookup:
        return Lookup(self.database, lambda: self.archive, self.dispatcher)

    def intake(self) -> Intake:
        return Intake(self.database, self.dispatcher, self.new_lookup(), self.settings.tries)

    def _keep(self, files: Mapping[Path, Blob], needed: Sequence[Blob]) -> list[Blob]:
        self.archive.keep(files)
        given = set(files.values())
        others = [blob for blob in needed if blob not in given]
        return self.archive.lacking(others) if others else []
