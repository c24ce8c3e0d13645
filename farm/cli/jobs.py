"""Commands on jobs and batches that exist."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from farm.cli import job_views, options
from farm.cli.following import follow, show_queued
from farm.cli.output import print_error, print_json, say
from farm.client import Batch, Farm, Job
from farm.client.batch import cancel_jobs, wait_until_submitted
from farm.client.fetching import fetch_files, folders_for
from farm.client.opening import open_backend
from farm.errors import FarmError
from farm.text import clean

JobOrBatch = Annotated[
    str, typer.Argument(metavar="JOB", help="A job or a batch: an id, a unique prefix of one, or a name.")
]


class Selection:
    """The jobs that some references name."""

    def __init__(self, references: list[str]) -> None:
        self.backend = open_backend()
        self.items: list[Job | Batch] = []
        for reference in references:
            if batch := self.backend.batch_named(reference):
                self.items.append(Batch(self.backend, batch, self.backend.jobs_of(batch)))
            else:
                self.items.append(Job(self.backend, self.backend.find_job(reference)))
        self.batches = list({item.id: item for item in self.items if isinstance(item, Batch)}.values())
        self.batch = self.batches[0].id if len(self.items) == 1 and self.batches else None
        self.job_ids = self._job_ids()

    def follow(self, output: Path | None, as_json: bool) -> None:
        batch_ids = [batch.id for batch in self.batches]
        for batch_id in batch_ids:
            wait_until_submitted(self.backend, batch_id)
        follow(self.backend, self._job_ids(), self.batch, output, as_json, batch_ids)

    def _job_ids(self) -> list[str]:
        named = (
            self.backend.jobs_of(item.id) if isinstance(item, Batch) else [item.id] for item in self.items
        )
        return list(dict.fromkeys(job_id for job_ids in named for job_id in job_ids))


def status(job: JobOrBatch, as_json: options.Json = False) -> None:
    """Show a job in full, or a batch's jobs."""
    chosen = Selection([job])
    reports = chosen.backend.reports(chosen.job_ids)
    summaries = [batch.summary for batch in chosen.batches]
    if as_json:
        print_json(reports if chosen.batch else reports[0])
    elif chosen.batch:
        job_views.show_batch(reports, summaries[0])
    else:
        job_views.show_status(reports[0])
    job_views.warn_of_absent_jobs(summaries)


def jobs(
    state: Annotated[
        str | None, typer.Option(help="queued, running, succeeded, cached, failed or cancelled.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="A name; a * in it stands for any text.")] = None,
    target: Annotated[str | None, typer.Option(help="A target, as it was submitted.")] = None,
    limit: Annotated[int, typer.Option(help="Jobs on a page.")] = 20,
    page: Annotated[int, typer.Option(help="Which page, from 1.")] = 1,
    as_json: options.Json = False,
    mine: Annotated[bool, typer.Option("--mine", help="Only those that you submitted.")] = False,
    submitter: Annotated[str | None, typer.Option(metavar="NAME", help="Only that token's.")] = None,
) -> None:
    """List jobs, the newest first."""
    reports = Farm().jobs(
        state=state, name=name, target=target, limit=limit, page=page, submitter=submitter, mine=mine
    )
    if as_json:
        print_json(reports)
    elif not reports:
        is_filtered = state or name or target or mine or submitter or page > 1
        say("No job matches." if is_filtered else "No jobs yet. Start one with `farm submit MODEL`.")
    else:
        job_views.show_table(reports)
        if len(reports) == limit:
            say(f"older jobs: add --page {page + 1}", style="dim", stderr=True)


def logs(
    job: options.JobRef,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a job's log, of all its attempts."""
    found = Farm().job(job)
    pieces = found.follow_logs() if follow else [found.logs()]
    if as_json:
        print_json({"id": found.id, "log": "".join(pieces)})
        return
    for piece in pieces:
        sys.stdout.write(clean(piece))
        sys.stdout.flush()


def wait(jobs: options.JobRefs, output: options.Output = None, as_json: options.Json = False) -> None:
    """Wait for jobs to end. Exits with 1 unless all succeed."""
    Selection(jobs).follow(output, as_json)


def cancel(jobs: options.JobRefs, as_json: options.Json = False) -> None:
    """Cancel jobs. A build goes on if another job still waits for it."""
    chosen = Selection(jobs)
    cancelled = set(cancel_jobs(chosen.backend, chosen.job_ids))
    reports = chosen.backend.reports(chosen.job_ids)
    if as_json:
        print_json(reports)
        return
    for report in reports:
        news = "cancelled" if report.id in cancelled else f"had already ended ({report.state})"
        say(f"{job_views.label(report)}: {news}")


def retry(
    jobs: options.JobRefs,
    detach: Annotated[bool, typer.Option("--detach", help="Queue, and return.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run failed or cancelled jobs again, and wait for them. Of a batch, only its failed jobs run."""
    chosen = Selection(jobs)
    retried = [item.retry() for item in {item.id: item for item in chosen.items}.values()]
    if not any(retried) and not any("failed" in batch.summary.jobs for batch in chosen.batches):
        hint = "For cancelled jobs, name them, or submit the batch again: what it built is cached."
        say(f"No job of the batch had failed. {hint}", stderr=True)
    if detach:
        show_queued(chosen.backend, chosen.job_ids, chosen.batch, as_json)
    else:
        chosen.follow(None, as_json)


def fetch(
    job: JobOrBatch,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Write the files here.")],
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Add converted.onnx, the graph that was parsed.")
    ] = False,
    allow_mismatch: Annotated[
        bool, typer.Option("--allow-mismatch", help="Fetch an engine even if it failed its check.")
    ] = False,
    reproducer: Annotated[
        bool, typer.Option("--reproducer", help="Write the small model that shows a mismatch instead.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a job's model.plan and manifest.json into a folder; a batch's into a subfolder each."""
    chosen = Selection([job])
    reports = chosen.backend.reports(chosen.job_ids)
    folders = folders_for(reports, output) if chosen.batch else {reports[0].id: output}
    summaries = [batch.summary for batch in chosen.batches]
    job_views.warn_of_absent_jobs(summaries)
    written, exit_status = [], int(any(summary.size > len(reports) for summary in summaries))
    if reproducer:  # a batch's good jobs have none to give
        reports = [report for report in reports if report.verification.outcome == "mismatch"] or reports
    wanted = {"onnx": onnx, "allow_mismatch": allow_mismatch, "reproducer": reproducer}
    for report in reports:
        folder = folders[report.id]
        try:
            files = fetch_files(chosen.backend, report, folder, **wanted)
        except FarmError as error:
            if not chosen.batch:
                raise
            print_error(error)
            exit_status = max(exit_status, error.exit_status)
            continue
        written.append({"id": report.id, "folder": str(folder), "files": files})
        if not as_json:
            paths = ", ".join(str(folder / name) for name in files)
            say(f"{job_views.label(report)}: wrote {paths}")
    if as_json:
        print_json(written if chosen.batch else written[0])
    raise typer.Exit(exit_status)
