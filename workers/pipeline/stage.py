"""How a stage is declared, and what it may ask of its surroundings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from farm.workers.pipeline.task import BuildTask

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    """A function whose annotations say what it reads and makes: the driver keeps one artifact of each type.

    It may read the `BuildTask`, the `Host`, the `BuildResult` so far, and what earlier stages made. It
    returns an artifact, a tuple of them, or None. An artifact's `findings()` go into the job's result.
    """

    name: str  # as the job's progress shows it; neighbours may share one
    make: Callable[..., Any]
    covers: Callable[..., tuple[Any, ...]] | None = None  # its cache key's parts, read as `make` reads
    when: Callable[..., bool] = lambda: True  # likewise

    @property
    def makes(self) -> Any:
        return get_type_hints(self.make)["return"]


class Host:
    """The surroundings of a pipeline. These share nothing with other builds."""

    def begin(self, stage: str) -> None:
        """A stage starts."""

    def cached(self, stage: Stage, task: BuildTask, key: str, make: Callable[[], T]) -> T:
        """What an earlier build made for this key, with its files in the task's folder; or else `make()`."""
        return make()

    @contextmanager
    def timing_caches(self) -> Iterator[tuple[list[Path], Path | None]]:
        """The caches to start from, and where to write the merged one."""
        yield [], None

    @contextmanager
    def gpu(self, *, alone: bool = False) -> Iterator[None]:
        """The GPU is free to run an engine. To time one, no other build may use it."""
        yield


class SilentHost(Host):
    """For a pipeline inside another's stage. It shares the machine, but not the progress or the cache."""

    def __init__(self, host: Host) -> None:
        self.outer = host
        self.timing_caches, self.gpu = host.timing_caches, host.gpu  # type: ignore[method-assign]
