"""Run a bundle: engines, and between them the ONNX that TensorRT could not take."""

import logging
import threading
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import InputError
from farm.records.partition import PART_FILE, Part
from farm.records.profile import counted_by_value
from farm.records.results import BuildResult
from farm.records.signature import TensorSpec
from farm.runtime.cuda import Gpu, Stream
from farm.runtime.device_array import DeviceArray
from farm.runtime.host_arrays import host_input, wrong_type
from farm.runtime.libraries import Libraries, Library, OnDevice
from farm.runtime.onnx_session import OnnxRuntimeError, OnnxSession
from farm.runtime.ports import Port
from farm.runtime.runner import Observer, Runner
from farm.runtime.selection import check_names

_NOT_NUMBERS = ("string", "sequence", "map", "optional", "undefined")
_OUTSIDE_PROFILES = ("no-profile", "wrong-shape")


@dataclass
class _Step:
    part: Part
    runner: Runner | None
    feeds_an_engine: bool
    gives_an_output: bool
    last_reads: list[str]
    session: OnnxSession | None = None  # an engine's is opened when a call first needs it


class Bundle:
    """Called as a `Runner` is. Each engine takes one call at a time, so calls overlap as on a belt.

    With no runners, onnxruntime runs every part, and no GPU is needed.
    """

    def __init__(self, folder: Path, result: BuildResult, runners: Mapping[str, Runner]) -> None:
        assert result.partition is not None
        parts = result.partition.parts
        self.result = result
        self.runners = runners
        self.fallbacks = dict.fromkeys(self.runners, 0)  # by engine, the calls that onnxruntime took for it
        self._folder = folder
        self._inputs = {tensor.name: tensor for tensor in result.inputs}
        ends = [*result.inputs, *result.outputs, *(tensor for part in parts for tensor in part.outputs)]
        self.ports = {t.name: _port(t) for t in reversed(ends) if t.dtype not in _NOT_NUMBERS}
        self.inputs = [self.ports[name] for name in self._inputs if name in self.ports]
        self._counted_values = counted_by_value(result.profiles)
        self._steps = self._schedule(parts)
        self._lock = threading.Lock()
        self._opening = threading.Lock()
        self.gpu: Gpu | str = "onnxruntime on the CPU"  # as timings name it
        if runners:
            self.gpu = gpu = next(iter(runners.values())).engine.gpu
            with gpu:
                self._stream = Stream(gpu)
            self._libraries = Libraries(self._stream)
        for step in self._steps:
            if step.runner is None:
                self._session(step)

    def run(
        self,
        feed: Mapping[str, Any],
        *,
        on_device: bool | None = None,
        profile: int | None = None,
        observe: Observer | None = None,
    ) -> dict[str, Any]:
        """`profile` is one of the whole model's, and decides nothing: each engine chooses among its own."""
        if feed.keys() != self._inputs.keys():
            check_names(feed, self._inputs, list(self._inputs))
        if on_device and not self.runners:
            raise InputError("the bundle was loaded on the CPU", "leave out on_device, or load it on a GPU")
        values = {name: self._checked(name, feed[name]) for name in self._inputs}
        if observe:
            counted = {n: tuple(self._on_host(n, values[n]).ravel().tolist()) for n in self._counted_values}
            observe({name: _shape(value) for name, value in values.items()}, counted)
        callers = next(filter(None, map(self._library_of, values.values())), None)
        library = None if on_device is False else callers or (self._libraries.any if on_device else None)
        for step in self._steps:
            given = {tensor.name: values[tensor.name] for tensor in step.part.inputs}
            stays = step.feeds_an_engine or (step.gives_an_output and library is not None)
            values |= self._run_engine(step, given, stays) or self._run_onnx(step, given)
            for name in step.last_reads:
                del values[name]
        return {t.name: self._delivered(t.name, values[t.name], library) for t in self.result.outputs}

    def activation_bytes(self, profile: int) -> int:
        """The most that the engines hold, whichever of the whole model's profiles a call is in."""
        engines = [runner.engine for runner in self.runners.values()]
        return sum(max(map(e.activation_bytes, range(len(e.result.profiles) or 1))) for e in engines)

    def _schedule(self, parts: tuple[Part, ...]) -> list[_Step]:
        results = {tensor.name for tensor in self.result.outputs}
        for_engines = {
            port.name for runner in self.runners.values() for port in runner.engine.inputs if not port.on_host
        }
        last_readers = {tensor.name: part.name for part in parts for tensor in part.inputs}
        return [
            _Step(
                part,
                self.runners.get(part.name),
                feeds_an_engine=any(tensor.name in for_engines for tensor in part.outputs),
                gives_an_output=any(tensor.name in results for tensor in part.outputs),
                last_reads=[
                    t.name for t in part.inputs if last_readers[t.name] == part.name and t.name not in results
                ],
            )
            for part in parts
        ]

    def _checked(self, name: str, value: Any) -> Any:
        """A shape that the model itself cannot take is the caller's fault, and no case for onnxruntime."""
        tensor = self._inputs[name]
        if tensor.dtype == "string":
            value = np.asarray(value)
            if value.dtype.kind not in "UO":
                raise wrong_type(_port(tensor.model_copy(update={"dtype": "str"})), value.dtype)
            return value
        port = self.ports[name]
        if not self._library_of(value):
            value = host_input(port, value)
        elif not hasattr(value, "shape"):
            value = self._on_host(name, value)
        if tensor.shape is not None:
            port.check_shape(_shape(value))
        return value

    def _run_engine(self, step: _Step, given: dict[str, Any], on_device: bool) -> dict[str, Any] | None:
        if step.runner is None:
            return None
        try:
            return step.runner.run(given, on_device=on_device)
        except InputError as error:
            if error.code not in _OUTSIDE_PROFILES:
                raise
            name = step.part.name
            with self._lock:
                self.fallbacks[name] += 1
                if self.fallbacks[name] == 1:
                    logging.getLogger("farm").warning("%s runs in onnxruntime when %s", name, error.message)
            return None

    def _run_onnx(self, step: _Step, given: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._session(step).run({n: self._on_host(n, value) for n, value in given.items()})
        except OnnxRuntimeError as error:
            raise InputError(
                f"the model cannot run these inputs: in {step.part.name}, {error}",
                "check that their shapes agree with one another, and that indices are in range",
                code="wrong-inputs",
            ) from error

    def _session(self, step: _Step) -> OnnxSession:
        if step.session is None:
            with self._opening:
                step.session = step.session or self._open(self._folder / step.part.name / PART_FILE)
        return step.session

    @staticmethod
    def _open(path: Path) -> OnnxSession:
        try:
            return OnnxSession(path)
        except OnnxRuntimeError as error:
            raise InputError(
                f"onnxruntime cannot load {path}: {error}",
                "keep the bundle's folder whole while it is in use; if it is, upgrade onnxruntime",
                code="cannot-load",
            ) from error

    def _library_of(self, value: Any) -> Library | None:
        return self._libraries.of(value) if self.runners else None

    def _on_host(self, name: str, value: Any) -> Any:
        library = self._library_of(value)
        if library is None:
            return value
        with self._lock, self._stream.gpu:
            return library.take(self.ports[name], value)

    def _delivered(self, name: str, value: Any, library: Library | None) -> Any:
        """An output as the caller's own kind of array. What is not numbers stays on the host."""
        is_input = name in self._inputs
        if library is None or name not in self.ports:
            value = self._on_host(name, value)
            return deepcopy(value) if is_input else value
        owner = self._library_of(value)
        if owner is library and not is_input:
            return value
        port = self.ports[name]
        with self._lock, self._stream.gpu:
            if isinstance(value, DeviceArray):
                value = OnDevice(value.pointer, value.shape, value)
            elif owner:
                value = owner.take(replace(port, on_host=False), value)
                owner.order()
            return self._copy(value, port.dtype, library)

    def _copy(self, value: OnDevice | NDArray[Any], dtype: np.dtype[Any], library: Library) -> Any:
        result, address = library.empty(value.shape, dtype)
        library.order()
        if isinstance(value, OnDevice):
            self._stream.copy(address, value.pointer, result.nbytes)
        else:
            value = np.asarray(value, dtype, order="C")
            self._stream.upload(address, value.ctypes.data, value.nbytes)
        self._stream.wait()
        return result


def _port(tensor: TensorSpec) -> Port:
    """A tensor as onnxruntime takes it: of the model's type, and on the host."""
    dtype = np.dtype(tensor.dtype)
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape or ())
    return Port(tensor.name, dtype, tensor.name, dtype, shape, on_host=True)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape)
