"""`farm compare`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.cli import options
from farm.cli.check import read_shape_set
from farm.cli.job_views import show_rows
from farm.cli.output import print_json, say
from farm.cli.submit import check_output, request_options
from farm.cli.verdicts import verdict_rows
from farm.errors import InputError
from farm.records.manifest import REPRODUCER_FOLDER
from farm.records.results import Verification
from farm.units import counted

_HEADINGS = {
    "passed": ("{candidate} matches {reference}", "green"),
    "mismatch": ("{candidate} does not match {reference}", "red"),
    "not-compared": ("{candidate} could not be compared with {reference}", "yellow"),
    "not-run": ("{candidate} was not run", "yellow"),
}


def compare(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=options.MODEL_HELP)],
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="An .onnx file, a job, a fetched folder, or a plan.")
    ],
    samples: options.Samples = None,
    dims: options.Dims = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    shapes: options.Shapes = None,
    shape_set: options.ShapeSet = None,
    strategy: options.Strategy = None,
    max_profiles: options.MaxProfiles = None,
    headroom: options.Headroom = None,
    signature: options.SignatureName = None,
    precision: options.Arithmetic = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="Write a mismatch's reproducer here.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Hold a candidate to a reference model, and name the nodes at fault. Exits with 0 only if it passes."""
    from farm.workers.compare import compare as judge

    check_output(output, is_fetched=True)
    flags = request_options(context)
    with tempfile.TemporaryDirectory(prefix="farm-job-") as folder:
        is_file = os.path.lexists(Path(candidate).expanduser()) or "://" in candidate
        if not is_file:
            flags = _fetch_job(candidate, Path(folder)) | flags
        found = judge(
            reference, candidate if is_file else folder, output=output, read_shape_set=read_shape_set, **flags
        )
    if as_json:
        print_json(found)
    else:
        _show(found, reference, candidate, output)
    raise typer.Exit(found.outcome != "passed")


def _fetch_job(name: str, folder: Path) -> dict[str, Any]:
    """Returns the job's own samples, as an option."""
    from farm.client.fetching import fetch_files, fetch_samples
    from farm.client.opening import open_backend

    backend = open_backend()
    try:
        [report] = backend.reports([backend.find_job(name)])
    except InputError as error:
        raise InputError(
            f"{name} is not a file or folder, and {error.message}", error.hint, code=error.code
        ) from None
    fetch_files(backend, report, folder, onnx=not report.partition, allow_mismatch=True)
    return {"samples": fetch_samples(backend, report, folder / "samples")}


def _show(found: Verification, reference: str, candidate: str, output: Path | None) -> None:
    heading, style = _HEADINGS[found.outcome]
    say(heading.format(candidate=candidate, reference=reference), style=style)
    where = f"on {found.gpu or 'a GPU'}" if found.level == "engine" else "as a graph on the CPU"
    show_rows([("ran", f"{counted(found.cases, 'case')}, {where}")] * bool(found.cases))
    show_rows([("why", found.reason)] if found.reason else [])
    show_rows(verdict_rows(found))
    show_rows(("note", note) for note in found.notes)
    if output and found.culprit and found.culprit.reproducer:
        say(f"wrote a small model that shows the fault in {output / REPRODUCER_FOLDER}")
