"""A handle on one job."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, Unpack

from farm.client.backend import Backend
from farm.client.fetching import fetch_file, fetch_files, require_engine
from farm.client.options import RepeatOptions
from farm.records.command import repeat_line
from farm.records.manifest import MANIFEST_FILE, Manifest
from farm.records.reports import JobReport, State
from farm.records.results import Failure, ProfileTiming
from farm.records.spec import Blob, BuildSpec


class Job:
    """What it reports is read from the farm each time, so it is never stale."""

    def __init__(self, backend: Backend, job_id: str) -> None:
        self._backend = backend
        self.id = job_id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def report(self) -> JobReport:
        """All that `farm status --json` prints."""
        return self._backend.reports([self.id])[0]

    @property
    def name(self) -> str:
        return self.report.name

    @property
    def state(self) -> State:
        return self.report.state

    @property
    def cached(self) -> bool:
        return self.report.cached

    @property
    def error(self) -> Failure | None:
        return self.report.error

    @property
    def spec(self) -> BuildSpec:
        return self._backend.asked(self.id).spec

    @property
    def manifest(self) -> Manifest:
        """Of its engine, without fetching that."""
        report = self.report
        require_engine(report)
        with TemporaryDirectory(prefix="farm-manifest-") as folder:
            [blob] = (artifact for artifact in report.artifacts if artifact.name == MANIFEST_FILE)
            return Manifest.read(self.copy_file(blob, Path(folder, MANIFEST_FILE)))

    def copy_file(self, blob: Blob, path: Path) -> Path:
        """Write one of the files that its spec or its report lists."""
        return fetch_file(self._backend, blob, path)

    def wait(self, timeout: float | None = None) -> Self:
        """Return once the job has ended, well or not. Raises TimeoutError, and leaves it running."""
        with self._backend.holding([self.id]):
            for _ in self._backend.watch([self.id], timeout):
                pass
        return self

    def fetch(
        self,
        folder: str | os.PathLike[str],
        *,
        onnx: bool = False,
        allow_mismatch: bool = False,
        reproducer: bool = False,
    ) -> Path:
        """Write the engine and its manifest, or a mismatch's reproducer, into a folder, and return that."""
        wanted = {"onnx": onnx, "allow_mismatch": allow_mismatch, "reproducer": reproducer}
        fetch_files(self._backend, self.report, Path(folder), **wanted)
        return Path(folder)

    def logs(self) -> str:
        return self._backend.log_after(self.id, 0)[0]

    def follow_logs(self) -> Iterator[str]:
        """Yield the log piece by piece as it is written, until the job ends."""
        position = 0
        with self._backend.holding([self.id]):
            for _ in self._backend.watch([self.id]):
                text, position = self._backend.log_after(self.id, position)
                if text:
                    yield text
                else:
                    time.sleep(0.1)

    def cancel(self) -> bool:
        """False means that the job had already ended."""
        return self._backend.cancel(self.id)

    def retry(self) -> Self:
        """Queue a failed or cancelled job again."""
        self._backend.retry(self.id)
        return self

    def pin(self, pinned: bool = True) -> None:
        """Keep the job, and all that it needs, from `farm gc`."""
        self._backend.set_pinned(self.id, pinned)

    def command(self, shape_flags: Sequence[str] | None = None) -> str:
        """The submit line that repeats the job, with other shape flags if they are given."""
        return repeat_line(self.report, self._backend.asked(self.id), shape_flags)

    def repeat(self, **options: Unpack[RepeatOptions]) -> "Job":
        """A new job of this one's stored model, samples and options. Traffic is added to its own."""
        from farm.client.repeating import repeat_order

        return Job(self._backend, self._backend.place(repeat_order(self._backend, self.id, options)[0], {}))

    def record_timings(self, timings: Sequence[ProfileTiming]) -> None:
        self._backend.record_timings(self.id, timings)
