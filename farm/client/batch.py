"""A handle on jobs that were submitted together."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from farm.client.backend import Backend
from farm.client.fetching import fetch_files, folders_for
from farm.client.job import Job
from farm.records.reports import BatchState, BatchSummary, JobReport

_POLL_SECONDS = 0.2


class Batch:
    def __init__(self, backend: Backend, batch_id: str, job_ids: list[str]) -> None:
        self._backend = backend
        self.id = batch_id
        self.jobs = [Job(backend, job_id) for job_id in job_ids]

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)

    @property
    def summary(self) -> BatchSummary:
        """Unlike `jobs` and `reports`, this counts the jobs that were removed or never queued."""
        return self._backend.summary(self.id)

    @property
    def state(self) -> BatchState:
        return self.summary.state

    @property
    def reports(self) -> list[JobReport]:
        return self._backend.reports(self._current_ids())

    def wait(self, timeout: float | None = None) -> Self:
        started = time.monotonic()
        wait_until_submitted(self._backend, self.id, timeout)
        left = None if timeout is None else round(max(0, timeout - (time.monotonic() - started)), 1)
        with self._backend.holding(job_ids := self._current_ids()):
            for _ in self._backend.watch(job_ids, left):
                pass
        return self

    def fetch(self, folder: str | os.PathLike[str], *, onnx: bool = False) -> dict[str, Path]:
        """Write each succeeded job's files into a subfolder, and return those by job id."""
        with self._backend.holding(self._current_ids()):
            reports = self.reports
            folders = folders_for(reports, Path(folder))
            done = [report for report in reports if report.state == "succeeded"]
            for report in done:
                fetch_files(self._backend, report, folders[report.id], onnx=onnx)
        return {report.id: folders[report.id] for report in done}

    def cancel(self) -> list[Job]:
        """Cancel the jobs that have not ended, and return them."""
        cancelled = cancel_jobs(self._backend, self._current_ids())
        by_id = {job.id: job for job in self}
        return [by_id[job_id] for job_id in cancelled]

    def retry(self) -> list[Job]:
        """Queue the failed jobs again, and return them."""
        failed = {report.id for report in self.reports if report.state == "failed"}
        return [job.retry() for job in self if job.id in failed]

    def _current_ids(self) -> list[str]:
        """Bring `jobs` up to date: its submitter may have added some, and `farm gc` removed some."""
        known = {job.id: job for job in self}
        job_ids = self._backend.jobs_of(self.id)
        self.jobs = [known.get(job_id) or Job(self._backend, job_id) for job_id in job_ids]
        return job_ids


def wait_until_submitted(backend: Backend, batch_id: str, timeout: float | None = None) -> None:
    """Return once the batch has all its jobs, or its submitter has gone."""
    started = time.monotonic()
    while "submitting" in backend.summary(batch_id).jobs:
        if timeout is not None and time.monotonic() - started >= timeout:
            raise TimeoutError(f"{batch_id} is still being submitted after {timeout:g} s")
        time.sleep(_POLL_SECONDS)


def cancel_jobs(backend: Backend, job_ids: Sequence[str]) -> list[str]:
    """Returns those that had not ended."""
    # The queued ones go first, or they would start in the slots that the running ones leave.
    waits = {report.id for report in backend.reports(job_ids) if report.state == "queued"}
    in_order = sorted(job_ids, key=lambda job_id: job_id not in waits)
    return [job_id for job_id in in_order if Job(backend, job_id).cancel()]
