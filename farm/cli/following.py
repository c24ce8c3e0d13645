"""Wait for jobs in front of the user: live progress, then the results."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import typer

from farm.cli import job_views
from farm.cli.output import console, make_table, print_error, print_json, say
from farm.client.backend import Backend
from farm.client.fetching import fetch_files, folders_for
from farm.errors import FarmError, UnreachableError
from farm.records.reports import JobReport, JobStatus
from farm.units import format_duration

_INTERRUPTED = 130
_FETCHES_AT_ONCE = 4
_ASK_WHY_SECONDS = 2


def follow(
    backend: Backend,
    job_ids: Sequence[str],
    batch: str | None,
    output: Path | None,
    as_json: bool,
    batch_ids: Sequence[str] = (),
) -> None:
    """Exits with 1 unless all succeed. `batch_ids` are batches among the jobs, which may have had more."""
    with interruptible(backend, job_ids, batch, as_json), backend.holding(job_ids):
        reasons = _Reasons(backend)
        reasons.say_new(job_ids)
        sizes = [backend.summary(batch_id).size for batch_id in batch_ids]
        delivery = _Delivery(backend, job_ids, output, is_one=max([len(job_ids), *sizes]) == 1)
        with _live_table() if sys.stderr.isatty() else _plain_lines() as show:
            for statuses in backend.watch(job_ids):
                show(statuses)
                reasons.say_new([status.id for status in statuses if status.state == "queued"])
                delivery.fetch_new(statuses)
        reports = backend.reports(job_ids)
        summaries = [backend.summary(batch_id) for batch_id in batch_ids]
        whole = backend.summary(batch) if batch else None
    if as_json:
        print_json(reports)
    elif len(reports) == 1 and batch is None:
        job_views.show_result(reports[0], delivery.written.get(reports[0].id))
    else:
        job_views.show_batch(reports, whole, output if delivery.written else None)
    for error in delivery.errors:
        print_error(error)
    job_views.warn_of_absent_jobs(summaries)
    has_failed = any(result.state != "succeeded" for result in reports) or any(
        summary.state != "succeeded" or (output and summary.removed) for summary in summaries
    )
    raise typer.Exit(max([int(has_failed), *(error.exit_status for error in delivery.errors)]))


def show_queued(backend: Backend, job_ids: Sequence[str], batch: str | None, as_json: bool) -> None:
    reports = backend.reports(job_ids)
    if as_json:
        print_json(reports)
    else:
        job_views.show_table(reports)
        say(f"next: farm wait {batch or ' '.join(job_ids)}")
    _Reasons(backend).say_new(job_ids)


@contextmanager
def interruptible(
    backend: Backend, job_ids: Sequence[str], batch: str | None, as_json: bool
) -> Iterator[None]:
    """On Ctrl-C or an error, say what became of the jobs."""
    try:
        yield
    except KeyboardInterrupt:
        reports = backend.reports(job_ids)
        states = ", ".join(f"{count} {state}" for state, count in Counter(r.state for r in reports).items())
        say(f"\nInterrupted. {f'Jobs: {states}.' if reports else 'Nothing was queued.'}", stderr=True)
        if live := [report.id for report in reports if not report.is_done]:
            _say_how_to_go_on(batch or " ".join(live))
        if as_json:
            print_json(reports)
        raise typer.Exit(_INTERRUPTED) from None
    except FarmError:
        if job_ids:
            _say_how_to_go_on(batch or " ".join(job_ids))
        raise


def _say_how_to_go_on(jobs: str) -> None:
    say("What was queued goes on in the background.", stderr=True)
    say(f"  follow it: farm wait {jobs}\n  stop it:   farm cancel {jobs}", stderr=True)


class _Reasons:
    """Says why jobs wait, each reason once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._said: set[str] = set()
        self._ask_after = 0.0

    def say_new(self, job_ids: Sequence[str]) -> None:
        if not job_ids or time.monotonic() < self._ask_after:
            return
        with suppress(UnreachableError):  # the wait itself deals with an outage
            for reason in self._backend.why_waiting(job_ids).values():
                if reason not in self._said:
                    self._said.add(reason)
                    say(f"waiting: {reason}", style="yellow", stderr=True)
        self._ask_after = time.monotonic() + _ASK_WHY_SECONDS


class _Delivery:
    """Fetches each job's files as soon as it succeeds, while the others still build."""

    def __init__(
        self, backend: Backend, job_ids: Sequence[str], output: Path | None, *, is_one: bool
    ) -> None:
        self._backend = backend
        self._folders: dict[str, Path] = {}
        if output and job_ids:
            self._folders = {job_ids[0]: output} if is_one else folders_for(backend.reports(job_ids), output)
        self.written: dict[str, Path] = {}
        self.errors: list[FarmError] = []

    def fetch_new(self, statuses: Sequence[JobStatus]) -> None:
        ready = [s.id for s in statuses if s.state == "succeeded" and s.id in self._folders]
        reports = self._backend.reports(ready) if ready else []
        if len(reports) == 1:
            self._fetch(reports[0])
        elif reports:
            with ThreadPoolExecutor(_FETCHES_AT_ONCE) as threads:
                list(threads.map(self._fetch, reports))

    def _fetch(self, report: JobReport) -> None:
        folder = self._folders.pop(report.id)
        try:
            fetch_files(self._backend, report, folder)
            self.written[report.id] = folder
        except FarmError as error:
            self.errors.append(error)


@contextmanager
def _plain_lines() -> Iterator[Callable[[Sequence[JobStatus]], None]]:
    said: dict[str, str] = {}

    def show(statuses: Sequence[JobStatus]) -> None:
        for status in statuses:
            now = status.stage or job_views.outcome(status)
            if said.get(status.id) != now:
                said[status.id] = now
                say(f"{job_views.label(status)}: {now} ({format_duration(status.seconds)})", stderr=True)

    yield show


@contextmanager
def _live_table() -> Iterator[Callable[[Sequence[JobStatus]], None]]:
    from rich.live import Live

    latest: list[JobStatus] = []

    def render() -> Any:
        room = max(1, console(True).height - 4)
        order = {"running": 0, "failed": 1, "queued": 2}
        shown = latest if len(latest) <= room else sorted(latest, key=lambda s: order.get(s.state, 3))[:room]
        rows = [
            (s.id, s.name, s.target, job_views.outcome(s), s.stage, format_duration(s.seconds)) for s in shown
        ]
        grid = make_table(["JOB", "NAME", "TARGET", "STATE", "STAGE", "TIME"], rows)
        grid.caption, grid.caption_justify = job_views.tally(latest) if len(latest) > 1 else None, "left"
        return grid

    def show(statuses: Sequence[JobStatus]) -> None:
        latest[:] = statuses

    with Live(get_renderable=render, console=console(True), transient=True, redirect_stdout=False):
        yield show
