"""All that the client asks of a farm. One back end has its servers, and one goes through `farm serve`."""

import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from farm.errors import AccessError, InputError, UnreachableError
from farm.host.stops import ctrl_z
from farm.records.capabilities import Capabilities
from farm.records.orders import Asked, DryRun, Order
from farm.records.reports import BatchSummary, JobReport, JobSearch, JobStatus, WorkerReport
from farm.records.results import ProfileTiming
from farm.records.spec import Blob
from farm.settings import Settings

if TYPE_CHECKING:
    from farm.db.shape_sets import ShapeSets

_NUDGE_SECONDS = 1


class Backend(ABC):
    outage_seconds: ClassVar[float]  # a wait that has begun rides out a restart
    poll_seconds: ClassVar[float]  # at the start of a wait

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def submitter(self) -> str | None:
        """The name that this client's jobs go by."""

    @property
    @abstractmethod
    def machine(self) -> Capabilities | None:
        """What an embedded farm can build. A fleet may gain any worker, and so has None."""

    @property
    @abstractmethod
    def lease_seconds(self) -> float: ...

    @property
    @abstractmethod
    def shape_sets(self) -> "ShapeSets": ...

    @abstractmethod
    def workers(self) -> list[WorkerReport]: ...

    @abstractmethod
    def find_job(self, reference: str) -> str: ...

    @abstractmethod
    def batch_named(self, reference: str) -> str | None: ...

    @abstractmethod
    def list_jobs(self, wanted: JobSearch) -> list[str]: ...

    @abstractmethod
    def jobs_of(self, batch_id: str) -> list[str]: ...

    @abstractmethod
    def summary(self, batch_id: str) -> BatchSummary: ...

    @abstractmethod
    def statuses(self, job_ids: Sequence[str]) -> list[JobStatus]: ...

    @abstractmethod
    def reports(self, job_ids: Sequence[str]) -> list[JobReport]: ...

    @abstractmethod
    def why_waiting(self, job_ids: Sequence[str]) -> dict[str, str]:
        """For each queued job that waits for more than its turn, the reason."""

    @abstractmethod
    def asked(self, job_id: str) -> Asked: ...

    @abstractmethod
    def log_after(self, job_id: str, position: int) -> tuple[str, int]: ...

    @abstractmethod
    def copy_out(self, blob: Blob, destination: Path, name: str) -> None:
        """Write a stored file, or raise. `name` is what the user knows it by."""

    @abstractmethod
    def predict(self, order: Order) -> DryRun: ...

    @abstractmethod
    def create_batch(self, name: str, size: int) -> str: ...

    @abstractmethod
    def place(self, order: Order, files: Mapping[Path, Blob]) -> str:
        """Make the job, and return its id. Of the files, only those that a build lacks are read."""

    @abstractmethod
    def cancel(self, job_id: str) -> bool:
        """False means that the job had ended."""

    @abstractmethod
    def retry(self, job_id: str) -> None: ...

    @abstractmethod
    def set_pinned(self, job_id: str, pinned: bool) -> None: ...

    @abstractmethod
    def record_timings(self, job_id: str, timings: Sequence[ProfileTiming]) -> None: ...

    @abstractmethod
    def renew_hold(self, hold_id: str, job_ids: Sequence[str], submitting: str | None) -> None: ...

    @abstractmethod
    def release_hold(self, hold_id: str) -> None: ...

    @abstractmethod
    def expect_orders(self) -> None:
        """Orders will follow once they are checked, so whatever takes time to start may start now."""

    @abstractmethod
    def keep_going(self) -> None:
        """Called now and then by whoever waits for jobs."""

    def find_batch(self, reference: str) -> str:
        if batch_id := self.batch_named(reference):
            return batch_id
        raise InputError(f"there is no batch {reference}", "`farm jobs --json` gives each job's batch")

    @contextmanager
    def holding(self, job_ids: Sequence[str] = (), *, submitting: str | None = None) -> Iterator[None]:
        """Keep `farm gc` off some jobs, or off a batch that this process fills, for as long as it lives."""
        hold_id, ended, lease = secrets.token_hex(8), threading.Event(), self.lease_seconds

        def renew() -> None:
            with suppress(UnreachableError, AccessError):  # a client that cannot write may still wait
                self.renew_hold(hold_id, job_ids, submitting)

        def keep_renewing() -> None:
            while not ended.wait(lease / 2):
                renew()

        with ctrl_z.handling():  # for the thread, which writes
            renew()
            renewer = threading.Thread(target=keep_renewing, daemon=True)
            renewer.start()
            is_reachable = True
            try:
                yield
            except UnreachableError as error:
                # The hold then lapses, which spares a second wait.
                is_reachable = error.code not in ("database", "server")
                raise
            finally:
                ended.set()
                if is_reachable:
                    renewer.join()
                    with suppress(UnreachableError, AccessError):
                        self.release_hold(hold_id)

    def watch(self, job_ids: Sequence[str], timeout: float | None = None) -> Iterator[list[JobStatus]]:
        """Yield the jobs' statuses again and again, until all have ended."""
        latest = {status.id: status for status in self.statuses(job_ids)}
        started = answered = time.monotonic()
        nudged = float("-inf")
        while True:
            yield list(latest.values())
            live = [job_id for job_id, status in latest.items() if not status.is_done]
            if not live:
                return
            now = time.monotonic()
            if timeout is not None and now - started >= timeout:
                raise TimeoutError(f"job {live[0]} is still {latest[live[0]].state} after {timeout:g} s")
            if now - nudged > _NUDGE_SECONDS:
                nudged = now
                self.keep_going()
            # Quick while an end may be near, and never a load on the machine that builds.
            time.sleep(min(self.poll_seconds * (1 + (now - started) / 4) + len(live) / 250, 2))
            try:
                latest |= {status.id: status for status in self._poll(live)}
                answered = time.monotonic()
            except UnreachableError:
                if time.monotonic() - answered > self.outage_seconds:
                    raise

    def _poll(self, job_ids: Sequence[str]) -> list[JobStatus]:
        """The statuses, with no wait for an outage to end."""
        return self.statuses(job_ids)
