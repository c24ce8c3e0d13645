"""`farm run` and `farm bench`: a job's engine or a fetched one, on this machine's GPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from farm.cli.options import Json
from farm.cli.output import print_json, say, table, warn
from farm.errors import AccessError, InputError, UnreachableError, on_os_error
from farm.records.manifest import MANIFEST_FILE
from farm.records.profile import describe_inputs
from farm.records.results import BuildResult
from farm.records.signature import Signature
from farm.settings import Settings
from farm.units import format_size

if TYPE_CHECKING:
    from farm.client import Job
    from farm.runtime.bundle import Bundle
    from farm.runtime.runner import Runner

JobOrFolder = Annotated[
    str,
    typer.Argument(metavar="JOB", help="A job's id, a unique prefix of one, a name, or a fetched folder."),
]
Device = Annotated[int, typer.Option(metavar="N", min=0, help="The GPU to use.")]
Cpu = Annotated[
    bool, typer.Option("--cpu", help="Run all the parts of a bundle in onnxruntime, with no GPU.")
]

_MAX_SECONDS = 3600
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

    source = _Source(job)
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

    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(
            f"--seconds {seconds:g} is out of range", f"give more than 0, and at most {_MAX_SECONDS}"
        )
    source = _Source(job)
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


class _Source:
    """Where the engine is: in the farm's store, or in a fetched folder, which needs no farm."""

    def __init__(self, reference: str) -> None:
        from farm.runtime.fetched import locate

        self._settings = Settings.load()
        self._path = Path(reference)
        self.job = _find_job(reference, self._settings)
        self.result: BuildResult
        if self.job:
            from farm.client.fetching import require_engine

            self.result = self.job.report
            require_engine(self.result)
        else:
            with on_os_error(f"cannot read {reference}", "name a folder that `farm fetch` wrote"):
                self.result = locate(self._path)[1]

    @contextmanager
    def opened(self, device: int | Literal["cpu"]) -> "Iterator[Runner | Bundle]":
        """A job's files stay until the end: a bundle opens some only when a call needs them."""
        from farm.runtime.driver import require_driver
        from farm.runtime.fetched import locate, open_runner

        if device != "cpu":
            require_driver()  # before a download that would be for nothing
        with ExitStack() as held:
            path = self._path
            if self.job:
                path = self.job.fetch(held.enter_context(tempfile.TemporaryDirectory(prefix="farm-engine-")))
            yield open_runner(*locate(path), device, self._settings.plugins)


def _find_job(reference: str, settings: Settings) -> "Job | None":
    """None for a path. A job goes before a folder of the same name, which may hold an older engine."""
    if find_spec("sqlalchemy") is None:  # an install that only serves
        return None
    # Unlike Path's, these answer False for a name that is too long to be a file's.
    folder = Path(reference).parent if os.path.isfile(reference) else Path(reference)  # noqa: PTH113
    is_fetched = os.path.isfile(folder / MANIFEST_FILE)  # noqa: PTH113
    is_spelt_as_path = reference == "." or reference.startswith(("./", "../", "/")) or reference.endswith("/")
    may_be_path = is_fetched or is_spelt_as_path
    has_farm = settings.url or settings.database_url or (settings.home / "farm.db").exists()
    if (is_fetched and is_spelt_as_path) or (may_be_path and not has_farm):
        return None

    from farm.client import Farm

    try:
        job = Farm().job(reference)
    except (InputError, UnreachableError) as error:
        if not may_be_path:
            raise
        if isinstance(error, UnreachableError):
            warn([f"took {reference} for a folder, as the farm cannot be asked: {error.message}"])
        return None
    if is_fetched:
        warn([f"took {reference} for job {job.id}; for the folder, write ./{reference}"])
    return job
