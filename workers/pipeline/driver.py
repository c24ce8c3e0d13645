"""Run stages in order. Caching, progress and the passing of artifacts happen here, and in no stage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, get_type_hints

from farm.records.base import digest_of
from farm.records.results import BuildResult
from farm.workers.pipeline.stage import Host, Stage
from farm.workers.pipeline.task import BuildTask

T = TypeVar("T")
_ADDED_UP = ("warnings", "repairs")  # any other finding replaces an earlier one


class Pipeline:
    def __init__(self, stages: Sequence[Stage], task: BuildTask, host: Host) -> None:
        self.stages = tuple(stages)
        self._functions = {stage: stage.make for stage in stages}
        self._done = 0
        self._artifacts: dict[type, Any] = {BuildTask: task, Host: host}

    def __getitem__(self, kind: type[T]) -> T:
        found: T = self.result if kind is BuildResult else self._artifacts[kind]  # type: ignore[assignment]
        return found

    @property
    def result(self) -> BuildResult:
        """What the stages have found so far, so a failed build has one too."""
        fields: dict[str, Any] = {}
        for artifact in self._artifacts.values():
            found = artifact.findings() if hasattr(artifact, "findings") else {}
            fields |= found | {name: fields.get(name, ()) + found.get(name, ()) for name in _ADDED_UP}
        return BuildResult(**fields)

    def run(self, before: Stage | None = None) -> BuildResult:
        """Go on up to a stage, or to the end."""
        for stage in self.stages[self._done : self.stages.index(before) if before else None]:
            if self._call(stage.when):
                self._release()
                make = partial(self._make, stage)
                if stage.covers:
                    key = digest_of(*self._call(stage.covers))
                    make = partial(self[Host].cached, stage, self[BuildTask], key, make)
                made = make()
                self.put(*made if isinstance(made, tuple) else [made])
                del made  # or it would outlive its release
            self._done += 1
        return self.result

    def put(self, *artifacts: object) -> None:
        self._artifacts |= {type(artifact): artifact for artifact in artifacts if artifact is not None}

    def take_findings(self, other: "Pipeline") -> None:
        """Another pipeline has done the rest of this one's work."""
        made = (own for kind, own in other._artifacts.items() if kind is not BuildTask)
        self.put(*(own for own in made if hasattr(own, "findings")))

    def instead(self, stage: Stage, make: Callable[..., Any]) -> None:
        """Have another function do a stage's work."""
        self._functions[stage] = make

    def skip_to(self, stage: Stage) -> None:
        """The caller will `put` what the stages before this one make."""
        self._done = self.stages.index(stage)
        self._release()

    def _make(self, stage: Stage) -> Any:
        self[Host].begin(stage.name)
        return self._call(self._functions[stage])

    def _call(self, function: Callable[..., T]) -> T:
        return function(*(self[kind] for kind in _reads(function)))

    def _release(self) -> None:
        """Drop what is in no result and has no reader left. A network holds all of a model's weights."""
        ahead = self.stages[self._done :]
        functions = [f for s in ahead for f in (self._functions[s], s.covers, s.when) if f]
        read = {Host, *(kind for function in functions for kind in _reads(function))}
        self._artifacts = {
            kind: made for kind, made in self._artifacts.items() if kind in read or hasattr(made, "findings")
        }


def _reads(function: Callable[..., Any]) -> list[type]:
    return [kind for name, kind in get_type_hints(function).items() if name != "return"]
