"""What is held to the reference: engines on a GPU, or the graphs that they were built from on the CPU."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from farm.errors import InputError
from farm.host.tensorrt_api import Specialization
from farm.records.manifest import ENGINE_FILE, RUNTIME_CACHE_FILE
from farm.records.padding import Padded, Padding, Router
from farm.records.partition import PART_FILE, Part
from farm.records.profile import Profile, counted_by_value, first_fit, is_exact
from farm.records.results import BuildResult
from farm.runtime.bundle_files import result_of
from farm.runtime.driver import require_driver
from farm.runtime.errors import ExecutionError, GpuMemoryError
from farm.runtime.onnx_session import OnnxSession
from farm.runtime.padding import cut_outputs, pad_feed
from farm.shapes.dimensions import has_static_sizes
from farm.workers.cases.making import Case, traffic_cases
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.precision import emulate_half_precision
from farm.workers.graph.nodes import Array
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import BuildTask, Built, Conversion
from farm.workers.verify.repeats import unstable_outputs
from farm.workers.verify.values import is_numeric

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle
    from farm.runtime.runner import Runner

Values = dict[str, Any]
SPECIALIZED = "with specialized kernels"
RUN_AGAIN = "run again"

MOST_SPECIALIZED = 4
_WHOLE = "."  # the folder of an engine that is no part of a bundle
_WARMING_SECONDS = 30
_SECONDS_A_RUN = 240


class _Started(NamedTuple):
    whole: "Runner | Bundle"
    runners: dict[str, "Runner"]


class Candidate(ABC):
    level: Literal["engine", "graph"]
    gpu: str | None = None
    notes: tuple[str, ...] = ()
    profiles: Sequence[Profile] = ()
    padding: Padding = MappingProxyType({})

    def padded(self, case: Case) -> Padded | None:
        """How a case is padded, if it is. One that is meant for a profile runs there as it is."""
        if case.profile is not None or not self.padding:
            return None
        padded = Router(self.profiles, self.padding).route(*_sizes(self.profiles, case.feed))
        return padded if padded and padded.steps else None

    @property
    @abstractmethod
    def fallbacks(self) -> Counter[str]:
        """By part, the calls that fitted none of its engine's profiles."""

    @abstractmethod
    def open(self) -> None:
        """Get ready to run, while the reference works on the first case."""

    def takes(self, case: Case) -> bool:
        return True

    @abstractmethod
    def runs(self, case: Case) -> dict[str, Values]:
        """The outputs by the model's names, under "". Under other labels, those that came out otherwise."""

    def serve(self, feed: Values) -> Values:
        """One call as in service, with nothing checked."""
        return self.runs(Case("a request", feed.copy))[""]


class Engines(Candidate):
    """They run as `Engine.load` would run them."""

    level = "engine"

    def __init__(self, task: BuildTask, result: BuildResult, *, specializes: bool = True) -> None:
        """A search for a fault of the general kernels can save the time to compile the others."""
        require_driver()
        # Only now: a worker without a GPU is spared these imports.
        from farm.runtime.bundle import Bundle
        from farm.runtime.cuda import open_gpu
        from farm.runtime.loading import LoadedEngine
        from farm.runtime.runner import Runner

        self._task, self.profiles, gpu = task, result.profiles, open_gpu(0)
        self.padding = result.padding
        parts = result.partition.parts if result.partition else ()
        results = {part.name: result_of(part, result) for part in parts if part.is_engine} or {_WHOLE: result}
        load = partial(
            LoadedEngine,
            flavour=task.target.flavour,
            gpu=gpu,
            plugins=task.plugins,
            version_compatible=task.spec.builder.version_compatible,
        )
        # `started` does not refer to self, or the GPU's memory would wait for the garbage collector.
        self._engines = engines = {n: load(task.folder / n / ENGINE_FILE, own) for n, own in results.items()}
        self.gpu, self._is_bundle = str(gpu), bool(parts)

        def started(specialization: Specialization) -> _Started:
            runners = {name: Runner(engine, specialization) for name, engine in engines.items()}
            return _Started(Bundle(task.folder, result, runners) if parts else runners[_WHOLE], runners)

        # In service a range runs general kernels at first, and then those that were compiled for the shape.
        has_range = any(not is_exact(profile) for own in results.values() for profile in own.profiles)
        self._started, self._serving = started, started("EAGER" if specializes else "NONE")
        self._general = (
            started("NONE")
            if has_range and specializes and task.target.flavour == "rtx" and result.specialize
            else None
        )
        self._specialized: dict[int | None, set[object]] = {}

    @property
    def fallbacks(self) -> Counter[str]:
        wholes = (started.whole for started in (self._serving, self._general) if started)
        return sum((Counter(getattr(whole, "fallbacks", {})) for whole in wholes), Counter())

    def open(self) -> None:
        for runner in self._serving.runners.values():
            for profile in range(len(runner.engine.result.profiles) or 1):
                with suppress(GpuMemoryError):
                    runner.prepare(profile)

    def takes(self, case: Case) -> bool:
        return self._is_bundle or case.generated or _fitting(self.profiles, case.feed) is not None

    def runs(self, case: Case) -> dict[str, Values]:
        runs: dict[str, Values] = {}
        last = self._serving
        if self._general and (self._is_bundle or not self._is_exact(case)):
            if self._may_specialize(case):
                runs[""] = self._general.whole.run(case.feed, profile=case.profile)
            else:
                last = self._general
        run = partial(last.whole.run, case.feed, profile=case.profile)
        first = runs[SPECIALIZED if runs else ""] = run()
        numbers = {name: array for name, array in first.items() if is_numeric(array)}
        if unstable := unstable_outputs(last.runners.values(), run, numbers):
            runs[RUN_AGAIN] = unstable
        return runs

    def serve(self, feed: Values) -> Values:
        return self._serving.whole.run(feed)

    def _may_specialize(self, case: Case) -> bool:
        """Each new shape takes half a second or more to compile."""
        shapes = self._specialized.setdefault(profile_of(self.profiles, case), set())
        own = tuple(np.shape(array) for array in case.feed.values())
        if len(shapes) < MOST_SPECIALIZED:
            shapes.add(own)
        if own not in shapes:
            self.notes = (
                f"specialized kernels were tried at the first {MOST_SPECIALIZED} shapes of each range",
            )
        return own in shapes

    def _is_exact(self, case: Case) -> bool:
        index = profile_of(self.profiles, case)
        return index is not None and (is_exact(self.profiles[index]) or self.padded(case) is not None)

    def store_kernels(self, conversion: Conversion) -> None:
        """Write the runtime caches, with the kernels of every profile and of the commonest shapes.

        TensorRT-RTX compiles again for each new shape of a range, and a call may stall for a second on that.
        """
        self._save_kernels()
        deadline, warmed = time.monotonic() + _WARMING_SECONDS, False
        warming = self._started("LAZY").whole
        try:
            for case in () if self._is_bundle else traffic_cases(self._task, conversion, self.profiles):
                if time.monotonic() > deadline:
                    break
                with suppress(InputError, GpuMemoryError):
                    warming.run(case.feed)
                    warmed = True
        except ExecutionError:  # no reference has vouched for these inputs, so they prove nothing
            return
        if warmed:
            self._save_kernels()

    def _save_kernels(self) -> None:
        for name, engine in self._engines.items():
            engine.save_kernels(self._task.folder / name / RUNTIME_CACHE_FILE)


class ConvertedGraphs(Candidate):
    """Each engine's place is taken by the graph that it was built from, in onnxruntime."""

    level = "graph"

    def __init__(
        self, task: BuildTask, conversion: Conversion, built: Built, result: BuildResult | None = None
    ) -> None:
        if result:
            self.profiles, self.padding = result.profiles, result.padding
        self._folder = task.folder
        self._parts = built.partition.parts if built.partition else ()
        self._segments = built.segments or {_WHOLE: (task, conversion)}
        self._converted: dict[str, Reference] = {}
        self._unconverted: dict[str, OnnxSession] = {}
        self._fallbacks = Counter[str]()

    @property
    def fallbacks(self) -> Counter[str]:
        return self._fallbacks.copy()

    def open(self) -> None:
        self._converted = {name: _open_converted(*segment) for name, segment in self._segments.items()}

    def runs(self, case: Case) -> dict[str, Values]:
        if padded := self.padded(case):
            return {"": cut_outputs(self._run_converted(_WHOLE, pad_feed(case.feed, padded)), padded)}
        if not self._parts:
            return {"": self._run_converted(_WHOLE, case.feed)}
        values = dict(case.feed)
        for part in self._parts:
            if part.is_engine and _takes(part, values):
                values |= self._run_converted(part.name, values)
                continue
            if part.is_engine:
                self._fallbacks[part.name] += 1
            if part.name not in self._unconverted:
                self._unconverted[part.name] = OnnxSession(self._folder / part.name / PART_FILE)
            values |= self._unconverted[part.name].run(values)
        return {"": values}

    def _run_converted(self, name: str, feed: Values) -> Values:
        conversion = self._segments[name][1]
        results, renamed = (
            self._converted[name].run(feed, timeout=_SECONDS_A_RUN),
            conversion.engine_names("output"),
        )
        return {
            tensor.name: _as_declared(array, tensor.dtype)
            for tensor in conversion.signature.outputs
            if (array := results.get(renamed.get(tensor.name, tensor.name))) is not None
        }


def _as_declared(array: Array, dtype: str) -> Array:
    """As the runtime would cast it, unless that would hide a wrong value: 1.9 is no 1, and 77 is no true."""
    if dtype in ("undefined", "string") or array.dtype.kind in "OSU":
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    return array if cast.dtype.kind in "iub" and not np.array_equal(cast, array) else cast


def _open_converted(task: BuildTask, conversion: Conversion) -> Reference:
    """onnxruntime lacks half-precision kernels, and hides overflow by not rounding between nodes."""
    with Context(task, conversion.model_path(task)) as context:
        if task.spec.graph.precision in ("fp16", "bf16"):
            context.infer()
            if emulate_half_precision(context.model):
                context.save(context.scratch / "emulated.onnx")
                return Reference(context.scratch / "emulated.onnx")
        return Reference(context.path)


def _takes(part: Part, values: Values) -> bool:
    is_static = all(has_static_sizes(tensor, values[tensor.name].shape) for tensor in part.inputs)
    return is_static and _fitting(part.profiles, {t.name: values[t.name] for t in part.inputs}) is not None


def profile_of(profiles: Sequence[Profile], case: Case) -> int | None:
    return _fitting(profiles, case.feed) if case.profile is None else case.profile


def _fitting(profiles: Sequence[Profile], feed: Values) -> int | None:
    return first_fit(profiles, *_sizes(profiles, feed))


def _sizes(profiles: Sequence[Profile], feed: Values) -> tuple[Values, Values]:
    counted = counted_by_value(profiles)
    shapes = {name: array.shape for name, array in feed.items()}
    return shapes, {name: feed[name].ravel().tolist() for name in counted}
