"""Each thing that the client asks of a farm, as a request to the server."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from farm.client.backend import Backend
from farm.client.remote.link import OUTAGE_SECONDS, Link, parsed
from farm.client.remote.transfers import download, upload_all
from farm.errors import UnreachableError
from farm.records import protocol
from farm.records.capabilities import Capabilities
from farm.records.orders import Asked, DryRun, MissingFilesError, Order
from farm.records.reports import BatchSummary, JobReport, JobSearch, JobStatus, WorkerReport
from farm.records.results import ProfileTiming
from farm.records.spec import Blob

if TYPE_CHECKING:
    from farm.db.shape_sets import ShapeSets

_IDS_A_REQUEST = 500
_ROUNDS = 4  # of an order: `farm gc` or damage may take a file after it was uploaded


class RemoteBackend(Backend):
    outage_seconds = OUTAGE_SECONDS
    poll_seconds = 0.2

    @cached_property
    def link(self) -> Link:
        return Link(self.settings.url or "", self.settings.token)

    @cached_property
    def session(self) -> protocol.Session:
        return parsed(protocol.Session, self.link.call("GET", "/session"))

    @property
    def submitter(self) -> str | None:
        return self.session.name

    @property
    def machine(self) -> Capabilities | None:
        return self.session.machine

    @property
    def lease_seconds(self) -> float:
        return self.session.lease_seconds

    @property
    def shape_sets(self) -> "ShapeSets":
        from farm.client.remote.shape_sets import RemoteShapeSets

        return RemoteShapeSets(self.link)

    def workers(self) -> list[WorkerReport]:
        return [parsed(WorkerReport, row) for row in self.link.call("GET", "/workers")]

    def find_job(self, reference: str) -> str:
        return str(self.link.call("POST", "/queries/job", {"reference": reference}))

    def batch_named(self, reference: str) -> str | None:
        if not reference.startswith("batch-"):
            return None
        found: str | None = self.link.call("POST", "/queries/batch", {"reference": reference})
        return found

    def list_jobs(self, wanted: JobSearch) -> list[str]:
        return list(self.link.call("POST", "/queries/jobs", wanted))

    def jobs_of(self, batch_id: str) -> list[str]:
        return list(self.link.call("GET", f"/batches/{batch_id}/ids"))

    def summary(self, batch_id: str) -> BatchSummary:
        return parsed(BatchSummary, self.link.call("GET", f"/batches/{batch_id}"))

    def statuses(self, job_ids: Sequence[str]) -> list[JobStatus]:
        return [parsed(JobStatus, row) for rows in self._ask("statuses", job_ids) for row in rows]

    def reports(self, job_ids: Sequence[str]) -> list[JobReport]:
        return [parsed(JobReport, row) for rows in self._ask("reports", job_ids) for row in rows]

    def why_waiting(self, job_ids: Sequence[str]) -> dict[str, str]:
        found = self._ask("waiting", job_ids, is_patient=False)
        return {job_id: reason for reasons in found for job_id, reason in reasons.items()}

    def asked(self, job_id: str) -> Asked:
        answer = self.link.call("GET", f"/jobs/{job_id}/asked")
        try:
            return Asked.model_validate(answer, extra="forbid")
        except ValidationError:
            return parsed(Asked, answer | {"is_whole": False})

    def log_after(self, job_id: str, position: int) -> tuple[str, int]:
        piece = self.link.call("GET", f"/jobs/{job_id}/log?after={position}")
        return piece["log"], piece["position"]

    def copy_out(self, blob: Blob, destination: Path, name: str) -> None:
        download(self.link, blob, destination, name)

    def predict(self, order: Order) -> DryRun:
        return parsed(DryRun, self.link.call("POST", "/queries/dry-run", order))

    def create_batch(self, name: str, size: int) -> str:
        batch = {"key": secrets.token_hex(16), "name": name, "size": size}
        return str(self.link.call("POST", "/batches", batch))

    def place(self, order: Order, files: Mapping[Path, Blob]) -> str:
        paths = {blob.sha256: path for path, blob in files.items()}
        for _ in range(_ROUNDS):
            placed = parsed(protocol.Placed, self.link.call("POST", "/jobs", order))
            if placed.id:
                return placed.id
            if lost := [blob for blob in placed.missing if blob.sha256 not in paths]:
                raise MissingFilesError(lost)
            upload_all(self.link, {paths[blob.sha256]: blob for blob in placed.missing})
        raise UnreachableError(
            f"the farm at {self.link} loses the files that it is sent",
            "ask its operator to run `farm doctor`",
            code="store",
        )

    def cancel(self, job_id: str) -> bool:
        return bool(self.link.call("POST", f"/jobs/{job_id}/cancel"))

    def retry(self, job_id: str) -> None:
        self.link.call("POST", f"/jobs/{job_id}/retry")

    def set_pinned(self, job_id: str, pinned: bool) -> None:
        self.link.call("PUT", f"/jobs/{job_id}/pin", {"pinned": pinned})

    def record_timings(self, job_id: str, timings: Sequence[ProfileTiming]) -> None:
        self.link.call(
            "PUT", f"/jobs/{job_id}/timings", {"timings": [timing.to_json() for timing in timings]}
        )

    def renew_hold(self, hold_id: str, job_ids: Sequence[str], submitting: str | None) -> None:
        if not self.session.read_only:
            hold = {"ids": list(job_ids[: protocol.MOST_IDS]), "submitting": submitting}
            self.link.call("PUT", f"/holds/{hold_id}", hold, is_patient=False)

    def release_hold(self, hold_id: str) -> None:
        if not self.session.read_only:
            self.link.call("DELETE", f"/holds/{hold_id}", is_patient=False)

    def expect_orders(self) -> None:
        """A token that cannot submit is found out before a model is downloaded or hashed."""
        if self.session.read_only:
            raise protocol.read_only_error(self.session.name)

    def keep_going(self) -> None:
        """The server does that when it is asked for statuses."""

    def _poll(self, job_ids: Sequence[str]) -> list[JobStatus]:
        found = self._ask("statuses", job_ids, is_patient=False)
        return [parsed(JobStatus, row) for rows in found for row in rows]

    def _ask(self, query: str, job_ids: Sequence[str], *, is_patient: bool = True) -> list[Any]:
        pieces = (job_ids[start : start + _IDS_A_REQUEST] for start in range(0, len(job_ids), _IDS_A_REQUEST))
        return [
            self.link.call("POST", f"/queries/{query}", {"ids": list(ids)}, is_patient=is_patient)
            for ids in pieces
        ]
