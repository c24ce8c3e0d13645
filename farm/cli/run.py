"""`farm run` and `farm bench`: a job's engine or a fetched one, on this machine's GPU."""

from pathlib import Path
from typing import Annotated, Any

import typer

from farm.cli.engine_source import Cpu, Device, EngineSource, JobOrFolder, check_seconds
from farm.cli.options import Json
from farm.cli.output import print_json, say, table, warn
from farm.errors import AccessError, InputError, on_os_error
from farm.records.profile import describe_inputs
from farm.records.signature import Signature
from farm.units import format_size

_OTHER_FOLDER = "name another folder with -o"


def run(
    job: JobOrFolder,
    samples: Annotated[list[Path], typer.Option(metavar="PATH", help="Real inputs. May be repeated.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Write one .npz for each sample here.")
    ] = Path("outputs"),
    device: Device = 0,
    json: Json = False,
    cpu: Cpu = False,
) -> None:
    """Run a job's engine, or a fetched folder, on samples, and write its outputs."""
    from farm.runtime.samples import find_samples, load_feed, output_names, write_outputs
    from farm.store.partial_files import drop_abandoned, replacing

    source = EngineSource(job)
    report = source.result
    requests = find_samples(Signature(inputs=report.inputs, outputs=report.outputs), samples)
    files = [output / name for name in output_names(requests)]
    sources = {Path(request.where).resolve() for request in requests}
    if clash := next((file for file in files if file.resolve() in sources), None):
        raise InputError(f"the outputs would overwrite the sample {clash}", _OTHER_FOLDER)
    drop_abandoned(output)
    written: list[dict[str, Any]] = []
    with source.opened("cpu" if cpu else device) as runner:
        for request, file in zip(requests, files, strict=True):
            feed = load_feed(request, report.inputs)
            try:
                outputs = runner.run(feed)
            except InputError as error:
                raise InputError(f"{request.where}: {error.message}", error.hint, code=error.code) from error
            with on_os_error(f"cannot write {file}", _OTHER_FOLDER), replacing(file) as partial:
                write_outputs(outputs, partial)
            shapes = {name: array.shape for name, array in outputs.items()}
            written.append({"sample": request.where, "file": str(file), "shapes": shapes})
            if not json:
                say(f"{request.where} -> {file}: {describe_inputs(shapes, {})}")
    if json:
        print_json(written)


def bench(
    job: JobOrFolder,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each profile.")] = 1.0,
    device: Device = 0,
    json: Json = False,
    cpu: Cpu = False,
) -> None:
    """Time each profile of a job's engine, or of a fetched folder. A job keeps the figures."""
    from farm.runtime.timing import time_profiles

    check_seconds(seconds)
    source = EngineSource(job)
    with source.opened("cpu" if cpu else device) as runner:
        timings = list(time_profiles(runner, seconds))
    if json:
        print_json(timings)
    else:
        say(f"{timings[0].gpu}, NumPy in to NumPy out, at each profile's opt")
        rows = [
            (
                timing.profile,
                describe_inputs(timing.shapes, {}),
                f"{timing.median_ms:.3f}",
                f"{timing.p99_ms:.3f}",
                f"{timing.calls_per_second:,.0f}",
                format_size(timing.activation_bytes),
            )
            for timing in timings
        ]
        table(("profile", "shapes", "median ms", "p99 ms", "calls/s", "activations"), rows)
    if source.job and not cpu:  # those would not be the engines' figures
        try:
            source.job.record_timings(timings)
        except AccessError as error:  # anybody may time an engine
            warn([f"the job does not keep these figures: {error.message}"])
