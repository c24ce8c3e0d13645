"""`farm submit`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.cli import options
from farm.cli.following import follow, interruptible, show_queued
from farm.cli.output import print_json, say, table, warn
from farm.client.opening import open_backend
from farm.client.submission import Submission
from farm.errors import InputError
from farm.records.orders import DryRun
from farm.records.request import Entry, Request, precisions_in


def submit(
    context: typer.Context,
    models: Annotated[list[str] | None, typer.Argument(metavar="MODEL...", help=options.MODEL_HELP)] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", metavar="YAML", help="A batch file.")] = None,
    output: options.Output = None,
    dims: options.Dims = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    shape_set: options.ShapeSet = None,
    strategy: options.Strategy = None,
    max_profiles: options.MaxProfiles = None,
    headroom: options.Headroom = None,
    targets: options.Targets = None,
    signature: options.SignatureName = None,
    task: options.Task = None,
    part: options.Part = None,
    preprocessor: options.Preprocessor = None,
    column: options.Column = None,
    precision: options.Precision = None,
    budget: options.Budget = None,
    outputs: options.Outputs = None,
    freeze: options.Freeze = None,
    fallback: options.Fallback = False,
    min_segment: options.MinSegment = None,
    workspace: options.Workspace = None,
    optimization_level: options.OptimizationLevel = None,
    tf32: options.Tf32 = None,
    version_compatible: options.VersionCompatible = False,
    hardware_compatibility: options.HardwareCompatibility = None,
    verify: options.Verify = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    heal: options.Heal = None,
    name: options.Name = None,
    priority: options.Priority = None,
    timeout: options.Timeout = None,
    force: options.Force = False,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
    pad: options.Pad = None,
    io_precision: options.IoPrecision = None,
    repeat: options.Repeat = None,
) -> None:
    """Build an engine for each model and target, and wait for them."""
    check_output(output, is_fetched=not (detach or dry_run))
    if repeat is not None:
        flags = request_options(context) | {"model": models or file, "target": targets or None}
        _repeat(repeat, flags, output, detach=detach, dry_run=dry_run, as_json=as_json)
        return
    if name and len(models or ()) > 1:
        raise InputError(
            "--name names one model's job, and there are several", "drop it, or use a batch file"
        )
    entries = _entries(models or [], file, targets, request_options(context))
    backend = open_backend()
    with Submission(backend, entries, is_dry_run=dry_run, tell=tell) as submission:
        warn(dict.fromkeys(text for prepared in submission.requests for text in prepared.warnings))
        if dry_run:
            _show_dry_run(submission.predict(), as_json)
            return
        if file or len(submission.requests) > 1:
            submission.start_batch()
        with interruptible(backend, submission.job_ids, submission.batch_id, as_json):
            job_ids = submission.queue()
        if detach:
            show_queued(backend, job_ids, submission.batch_id, as_json)
        else:
            follow(backend, job_ids, submission.batch_id, output, as_json)


def tell(text: str) -> None:
    say(text, stderr=True)


def request_options(context: typer.Context) -> dict[str, Any]:
    """The flags that were given, as fields of a request."""
    typed = {name for name in context.params if context.get_parameter_source(name).name != "DEFAULT"}  # type: ignore[union-attr]
    return {
        name: value for name, value in context.params.items() if name in typed & Request.model_fields.keys()
    }


def _entries(
    models: list[str], file: Path | None, targets: list[str] | None, flags: dict[str, Any]
) -> list[Entry]:
    if file is None:
        several = len(models) > 1
        return [
            Entry({"model": model, "target": target, **own}, model if several else "", shares_flags=several)
            for model in dict.fromkeys(models)
            for own in by_precision(model, flags)
            for target in (dict.fromkeys(targets) if targets else [None])
        ]
    if models:
        raise InputError("--file cannot be mixed with models on the command line", "add them to the file")
    from farm.submit.batch_file import read_batch_file

    return read_batch_file(file, flags | ({"target": targets} if targets else {}))


def by_precision(model: str, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """`--precision fp16,int8` asks for a job in each, named as a batch file would name them."""
    precisions = precisions_in(flags.get("precision"))
    if len(precisions) == 1:
        return [flags | {"precision": precisions[0]}]
    from farm.models.source import default_name

    name = (flags.get("name") or default_name(model))[:190]
    return [flags | {"precision": precision, "name": f"{name}-{precision}"} for precision in precisions]


def check_output(output: Path | None, *, is_fetched: bool) -> None:
    if output is None:
        return
    if not is_fetched:
        raise InputError(
            "-o has no effect with --detach or --dry-run", "drop it, and use `farm fetch JOB -o DIR`"
        )
    nearest = next(path for path in (output.absolute(), *output.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write to {output}: {nearest} is not a folder", "-o takes a folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write to {output}: {nearest} is read-only", "choose another folder")


def _repeat(
    job: str, flags: dict[str, Any], output: Path | None, *, detach: bool, dry_run: bool, as_json: bool
) -> None:
    from farm.client.repeating import repeat_order

    backend = open_backend()
    order, warnings = repeat_order(backend, backend.find_job(job), flags)
    warn(warnings)
    if dry_run:
        _show_dry_run([backend.predict(order)], as_json)
    elif detach:
        show_queued(backend, [backend.place(order, {})], None, as_json)
    else:
        follow(backend, [backend.place(order, {})], None, output, as_json)


def _show_dry_run(predictions: list[DryRun], as_json: bool) -> None:
    if as_json:
        print_json(predictions)
        return
    table(
        ["NAME", "TARGET", "ACTION", "WHY"],
        [(p.name, p.target, p.action, "; ".join(p.reasons)) for p in predictions],
    )
    builds = sum(p.action == "build" for p in predictions)
    say(f"{builds} to build, {len(predictions) - builds} cached. Nothing was queued.")
