"""`farm shapes`: plan profiles, keep sets of shapes, and check an engine against them."""

import math
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farm.cli import options
from farm.cli.output import print_json, say, table, warn
from farm.errors import InputError, on_os_error
from farm.records.padding import Padding, describe_padding
from farm.records.profile import Profile, describe, describe_inputs, is_exact
from farm.records.shape_request import Observation, check_set_name
from farm.records.signature import TensorSpec
from farm.units import counted, format_percent

if TYPE_CHECKING:
    from farm.client import Farm
    from farm.records.spec import BuildSpec
    from farm.shapes.coverage import Coverage
    from farm.workers.pipeline.task import Planned

app = typer.Typer(
    help="Plan profiles from real traffic, and keep that traffic in shape sets.", no_args_is_help=True
)

_FORMATS = {"jsonl": "jsonl", "json": "jsonl", "pbtxt": "pbtxt", "paddle": "pbtxt", "trtexec": "trtexec"}

SetName = Annotated[str, typer.Argument(metavar="NAME", help="A shape set.")]
OptionalSetName = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A shape set.")]
FromJob = Annotated[
    str | None, typer.Option("--job", metavar="JOB", help="Take the shapes stored with a job.")
]
Model = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="The model that the shapes are for.")
]


@app.command("plan")
def plan_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    samples: options.Samples = None,
    shape_set: options.ShapeSet = None,
    strategy: options.Strategy = None,
    max_profiles: options.MaxProfiles = None,
    headroom: options.Headroom = None,
    dims: options.Dims = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    shapes: options.Shapes = None,
    signature: options.SignatureName = None,
    outputs: options.Outputs = None,
    freeze: options.Freeze = None,
    as_json: options.Json = False,
    pad: options.Pad = None,
    task: options.Task = None,
    part: options.Part = None,
    preprocessor: options.Preprocessor = None,
    column: options.Column = None,
) -> None:
    """Show the profiles that a submit would build, each with its share of the traffic."""
    given = {name: value for name, value in locals().items() if name != "as_json"}

    from farm.shapes.coverage import measure_coverage
    from farm.shapes.dimensions import with_static_sizes

    spec, plan = _preview(given)
    inputs = spec.signature.inputs
    traffic = [
        seen.model_copy(update={"shapes": with_static_sizes(inputs, seen.shapes)})
        for seen in spec.shapes.observations
    ]
    found = measure_coverage(plan.profiles, traffic, padding=plan.padding)
    if as_json:
        print_json(
            {"profiles": plan.profiles, "padding": plan.padding, **found.to_json(), "warnings": plan.warnings}
        )
        return
    warn(plan.warnings)
    _show_profiles(plan.profiles, plan.padding, found, inputs)
    if found.requests:
        say(f"{_amount(traffic)}: {_summary(found)}")


@app.command("add")
def add_command(
    name: SetName,
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Samples or shape logs.")
    ] = None,
    samples: options.Samples = None,
    model: Model = None,
    chosen: options.SignatureName = None,
    as_json: options.Json = False,
) -> None:
    """Add the shapes in files to a set, which is made if it is new."""
    from farm.shapes.collect import read_traffic

    check_set_name(name)
    if not paths and not samples:
        raise InputError(
            "there is nothing to add", f"name a file: farm shapes add {shlex.quote(name)} log.jsonl"
        )
    if chosen and not model:
        raise InputError("--signature has no effect without --model", "name the SavedModel, or drop it")
    signature = None
    if model:
        from farm.models.source import read_signature

        signature = read_signature(model, chosen)
    observations, warnings = read_traffic(signature, [*(paths or ()), *(samples or ())])
    warn(warnings)
    shape_sets = _farm().shape_sets
    shape_sets.add(name, observations)
    summary = next(summary for summary in shape_sets.list() if summary.name == name)
    if as_json:
        print_json({**summary.to_json(), "added": sum(seen.count for seen in observations)})
    else:
        say(f"added {_amount(observations)} to {name}, which now has {counted(summary.requests, 'request')}")


@app.command("list")
def list_command(as_json: options.Json = False) -> None:
    """List the shape sets."""
    summaries = _farm().shape_sets.list()
    if as_json:
        print_json(summaries)
    elif summaries:
        rows = [(s.name, f"{s.requests:,}", f"{s.distinct:,}", f"{s.created_at:%Y-%m-%d}") for s in summaries]
        table(["NAME", "REQUESTS", "DISTINCT", "CREATED"], rows)
    else:
        say("there are no shape sets yet: make one with `farm shapes add NAME PATH`")


@app.command("show")
def show_command(
    name: OptionalSetName = None,
    job: FromJob = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Rows to list. JSON has them all.")] = 20,
    as_json: options.Json = False,
) -> None:
    """Show a set's shapes, the commonest first."""
    observations, _ = _stored(name, job)
    ranked = sorted(observations, key=lambda seen: -seen.count)
    requests = sum(seen.count for seen in ranked)
    if as_json:
        print_json({"name": name or job, "requests": requests, "distinct": len(ranked), "shapes": ranked})
        return
    say(f"{name or job}: {_amount(ranked)}")
    if ranked:
        _show_requests(ranked[:limit], requests)
    if len(ranked) > limit:
        say(f"and {len(ranked) - limit:,} more; --limit shows them")


@app.command("remove")
def remove_command(name: SetName) -> None:
    """Remove a shape set. Jobs keep the shapes that they were planned from."""
    _farm().shape_sets.remove(name)
    say(f"removed {name}")


@app.command("export")
def export_command(
    name: OptionalSetName = None,
    job: FromJob = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="jsonl (default), pbtxt or trtexec.")
    ] = None,
    model: Model = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write here.")] = None,
) -> None:
    """Write a set as JSON Lines, as Paddle's shape_range_info.pbtxt, or as trtexec's flags."""
    from farm.shapes import export

    chosen = (
        _FORMATS.get(form.lower()) if form else "pbtxt" if output and output.suffix == ".pbtxt" else "jsonl"
    )
    if chosen is None:
        raise InputError(f"{form!r} is not a format", "choose jsonl, pbtxt or trtexec")
    if model and job:
        raise InputError("--model has no effect with --job", "leave it out")
    observations, profiles = _stored(name, job, with_cuts=True)
    if model:
        spec, plan = _preview({"model": model, "shape_set": name})
        observations, profiles = spec.shapes.observations, plan.profiles
        warn(plan.warnings)
    if chosen != "jsonl" and profiles is None and (unclear := export.possible_dimensions(observations)):
        names = ", ".join(unclear)
        warn([f"{names}: written as inputs of rank 1; if they name dimensions, add --model to resolve them"])
    if chosen == "trtexec":
        if profiles is None:
            profiles = [export.one_range(observations)]
            warn(
                ["this is one range, unchecked; with --model you get the profiles that a submit would build"]
            )
        text = export.trtexec_flags(profiles) + "\n"
    elif chosen == "pbtxt":
        text = export.paddle_text(observations or export.corners_of(profiles or ()))
    elif observations:
        text = "".join(export.json_lines(observations))
    else:
        raise InputError(
            f"{name or job} has no samples", "export its profiles with --format trtexec or pbtxt"
        )
    if output is None:
        say(text.removesuffix("\n"))
        return
    with on_os_error(f"cannot write {output}", "choose another -o"):
        output.write_text(text, encoding="utf-8")


@app.command("coverage")
def coverage_command(
    reference: options.JobRef,
    shape_sets: Annotated[
        list[str] | None,
        typer.Option("--shape-set", metavar="NAME", help="The traffic to check; sets add up."),
    ] = None,
    samples: options.Samples = None,
    fail_under: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit with 1 if less is covered: 0.99, or 99%.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show how much traffic hits an exact profile, a range or nothing, and how to fix the misses."""
    from farm.shapes.collect import read_traffic
    from farm.shapes.coverage import measure_coverage
    from farm.submit.raw_samples import preprocess_for_job

    least = None if fail_under is None else _share(fail_under)
    shape_set = ",".join(shape_sets or ())
    if not shape_set and not samples:
        raise InputError("there is no traffic to check", "add --shape-set NAME or --samples PATH")
    farm = _farm()
    job = farm.job(reference)
    report, spec = job.report, job.spec
    if report.state != "succeeded":
        raise InputError(
            f"job {job.id} has no engine: its state is {report.state}", f"see `farm status {job.id}`"
        )
    stored = farm.shape_sets.read(shape_set) if shape_set else ()
    files, raw = preprocess_for_job(farm.settings, report.source, spec, samples or ())
    traffic, warnings = read_traffic(spec.signature, files, (*stored, *raw.traffic), frozen=spec.graph.freeze)
    warnings += raw.warnings
    found = measure_coverage(report.profiles, traffic, report.inputs, padding=report.padding)
    command = _covering_line(job.id, spec, shape_sets or (), samples or ()) if found.misses else None
    warn(warnings)
    if as_json:
        plan = {"profiles": report.profiles, "padding": report.padding}
        print_json({"job": job.id, **plan, **found.to_json(), "command": command})
    else:
        _show_profiles(report.profiles, report.padding, found, report.inputs)
        say(f"{_amount(traffic)}: {_summary(found)}")
    if command and not as_json:
        say("\nthe commonest misses:")
        _show_requests(found.misses, found.requests)
        if measure_coverage([{}], traffic, report.inputs).misses:
            say("some differ from the model's rank or static sizes, so no engine of this model can run them")
        say(f"\nto cover this traffic as well as the job's own:\n  {command}")
    if least is not None and found.coverage < least:
        say(
            f"coverage of {format_percent(found.coverage)} is under --fail-under {fail_under}",
            style="red",
            stderr=True,
        )
        raise typer.Exit(1)


def _farm() -> "Farm":
    from farm.client import Farm

    return Farm()


def _preview(given: dict[str, Any]) -> "tuple[BuildSpec, Planned]":
    from farm.records.request import Request
    from farm.settings import Settings
    from farm.submit.preparation import Preparer
    from farm.workers.preview import local_task, preview_plan

    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        settings = Settings.load()
        preparer = Preparer(settings, Path(folder), lambda name: _farm().shape_sets.read(name))
        prepared = preparer.prepare(Request.of({**given, "target": "rtx"}))
        warn(prepared.warnings)
        task = local_task(prepared.spec, prepared.model.path, prepared.samples, Path(folder), settings)
        return prepared.spec, preview_plan(task)


def _stored(
    name: str | None, job: str | None, with_cuts: bool = False
) -> tuple[Sequence[Observation], Sequence[Profile] | None]:
    """A set's shapes, or a job's shapes and profiles. A bundle also has shapes where it was cut."""
    if name and not job:
        return _farm().shape_sets.read(name), None
    if job and not name:
        found = _farm().job(job)
        report, request = found.report, found.spec.shapes
        cuts = report.partition.shapes if with_cuts and report.partition else ()
        return cuts or request.observations, report.profiles or request.profiles
    raise InputError(
        "name either a shape set or a job", "write NAME, or --job JOB; `farm shapes list` lists sets"
    )


def _covering_line(job_id: str, spec: "BuildSpec", shape_sets: Iterable[str], samples: Iterable[Path]) -> str:
    flags = [word for name in shape_sets for word in ("--shape-set", name)]
    flags += [word for path in samples for word in ("--samples", str(path.absolute()))]
    if spec.shapes.strategy not in ("auto", "range"):  # the others take few shapes, or only some kinds
        flags += ["--strategy", "auto"]
    return shlex.join(["farm", "submit", "--repeat", job_id, *flags])


def _share(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InputError(f"--fail-under {text} is not a share", "write 0.99, or 99%")
    return round(number / 100, 12) if number > 1 or "%" in text else number


def _show_profiles(
    profiles: Sequence[Profile], padding: Padding, found: "Coverage", inputs: Sequence[TensorSpec]
) -> None:
    if not profiles:
        say("the model is static, and needs no profile")
        return
    rows = [
        (
            index,
            "exact" if is_exact(profile) else "range",
            format_percent(share) if found.requests else "-",
            describe(profile, inputs),
        )
        for index, (profile, share) in enumerate(zip(profiles, found.shares, strict=True))
    ]
    table(["PROFILE", "KIND", "TRAFFIC", "INPUTS"], rows)
    for line in describe_padding(padding):
        say(f"padding: {line}")


def _show_requests(observations: Sequence[Observation], requests: int) -> None:
    rows = [
        (f"{seen.count:,}", format_percent(seen.count / requests), describe_inputs(seen.shapes, seen.values))
        for seen in observations
    ]
    table(["REQUESTS", "SHARE", "INPUTS"], rows)


def _summary(found: "Coverage") -> str:
    exact, in_range, missed = map(format_percent, (found.exact, found.range, found.missed))
    padded = f"; {format_percent(found.padded)} padded, with {found.waste:.1%} waste" if found.padded else ""
    return f"{exact} exact, {in_range} in a range, {missed} missed{padded}"


def _amount(observations: Sequence[Observation]) -> str:
    requests = sum(seen.count for seen in observations)
    return f"{counted(requests, 'request')} of {counted(len(observations), 'distinct shape')}"
