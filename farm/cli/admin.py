"""Commands for whoever runs the farm."""

import socket
from typing import Annotated

import typer

from farm.cli import options
from farm.cli.output import print_json, say, table
from farm.client import Farm
from farm.client.opening import open_backend
from farm.db import schema
from farm.db.database import Database
from farm.settings import Settings

app = typer.Typer(help="Look after the database.", no_args_is_help=True)


@app.command()
def upgrade(as_json: options.Json = False) -> None:
    """Make the tables, or bring them up to this release."""
    database = Database(Settings.load().for_operator("`farm db upgrade`"), check_schema=False)
    before = schema.upgrade(database)
    if as_json:
        print_json({"before": before, "schema": schema.REVISION})
    else:
        say(
            f"{database} {'already has' if before == schema.REVISION else 'now has'} schema {schema.REVISION}"
        )


def doctor(as_json: options.Json = False) -> None:
    """Check TensorRT, the GPUs, the database, the broker and the store, and say how to fix each fault."""
    findings = Farm().doctor()
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        style = {"ok": None, "note": "yellow", "fault": "red"}[finding.status]
        say(f"{finding.status:<6}{finding.part:<10}{finding.detail}", style=style)
        if finding.mend:
            say(f"{'':<16}-> {finding.mend}")
    raise typer.Exit(3 if any(finding.status == "fault" for finding in findings) else 0)


def worker(
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="rtx builds at once; one for each core by default.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Log each event as a line of JSON.")] = False,
) -> None:
    """Take jobs from the broker until stopped. SIGTERM lets the running builds finish."""
    from farm.workers.service.events import log_to_stderr
    from farm.workers.service.fleet import run_worker

    settings = Settings.load(concurrency=concurrency).for_operator("`farm worker`")
    log_to_stderr(as_json=as_json)
    run_worker(settings)


def workers(
    this_host: Annotated[
        bool, typer.Option("--this-host", help="Only this machine's; exit with 1 if there is none.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the live workers, what they can build, their load, and why any has stepped out."""
    backend = open_backend()
    live = [
        w for w in backend.workers() if not this_host or w.name.rpartition("-")[0] == socket.gethostname()
    ]
    if as_json:
        print_json(live)
    elif live:
        rows = [
            (
                w.name,
                f"{w.running}/{w.slots}" + ("" if w.state == "active" else f" {w.state}"),
                w.offer.describe(),
                ", ".join(gpu.name for gpu in w.offer.gpus) or "none",
            )
            for w in live
        ]
        table(["WORKER", "LOAD", "BUILDS", "GPUS"], rows)
        for sick in (w for w in live if w.fault):
            say(f"{sick.name} has stepped out: {sick.fault}", style="yellow")
    elif backend.machine:
        say("No worker is running. The local pool starts by itself when there is a job.")
    else:
        say("No worker is running. Start one with `farm worker`.")
    raise typer.Exit(int(this_host and not live))
