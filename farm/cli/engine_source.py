"""An engine as the commands that run one are told of it: by its job, or by a fetched folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from farm.cli.output import warn
from farm.errors import InputError, UnreachableError, on_os_error
from farm.records.manifest import MANIFEST_FILE
from farm.records.results import BuildResult
from farm.settings import Settings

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


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(
            f"--seconds {seconds:g} is out of range", f"give more than 0, and at most {_MAX_SECONDS}"
        )


class EngineSource:
    """Where the engine is: in the farm's store, or in a fetched folder, which needs no farm."""

    def __init__(self, reference: str) -> None:
        from farm.runtime.fetched import locate

        self._settings = Settings.load()
        self._path = Path(reference)
        self.job = find_job(reference, self._settings)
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


def find_job(reference: str, settings: Settings) -> "Job | None":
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
