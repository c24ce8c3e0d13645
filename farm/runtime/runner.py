"""Run one engine, on arrays from the host or the device."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from farm.host.tensorrt_api import Specialization
from farm.records.padding import Router
from farm.records.profile import is_exact
from farm.runtime.context import ProfileContext
from farm.runtime.cuda import Stream
from farm.runtime.errors import ExecutionError
from farm.runtime.gate import CAPTURES
from farm.runtime.host_arrays import host_input
from farm.runtime.layout import Layout, Slot, pack
from farm.runtime.libraries import Libraries, Library, OnDevice
from farm.runtime.loading import LoadedEngine
from farm.runtime.memory import ALIGNMENT, DeviceBlock
from farm.runtime.ports import Shape
from farm.runtime.selection import check_names, choose_profile
from farm.runtime.staging import SMALL, Staging, keep

Observer = Callable[[Mapping[str, Shape], Mapping[str, Shape]], object]

_MAX_LAYOUTS = 4096


class Runner:
    """Calls take turns, and each ends with the GPU done. That is what lets all profiles share memory."""

    def __init__(self, engine: LoadedEngine, specialization: Specialization = "LAZY") -> None:
        self.engine = engine
        self._specialization = specialization if engine.result.specialize else "NONE"
        self.contexts: dict[int, ProfileContext] = {}
        self._names = frozenset(tensor.name for tensor in engine.result.inputs)
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._exact: dict[int, Layout] = {}  # by profile, for the calls that are padded to it
        self._router = Router(engine.result.profiles, engine.result.padding)
        self._lock = threading.Lock()
        with engine.gpu:
            self._stream = Stream(engine.gpu)
            self._staging = Staging(self._stream)
            self._activations = DeviceBlock(engine.gpu, 0)
        self._libraries = Libraries(self._stream)

    def run(
        self,
        feed: Mapping[str, Any],
        *,
        on_device: bool | None = None,
        profile: int | None = None,
        observe: Observer | None = None,
    ) -> dict[str, Any]:
        """`profile` overrides the first that fits, and padding. `observe` is told the shapes, fit or not."""
        if feed.keys() != self._names:
            check_names(feed, self._names, [port.name for port in self.engine.inputs])
        with self._lock, self.engine.gpu:
            try:
                return self._run(feed, on_device, profile, observe)
            except BaseException:
                with suppress(ExecutionError):  # the first error is the one to report
                    self._stream.wait()
                raise

    def prepare(self, profile: int) -> ProfileContext:
        """Make a profile's context now, rather than on its first use."""
        with self._lock, self.engine.gpu, CAPTURES:
            return self._context(profile)

    def is_known_to_end(self, profile: int) -> bool:
        with self._lock, self.engine.gpu, CAPTURES:
            return self._context(profile).is_known_to_end

    def fill_activations(self, byte: int) -> None:
        """Overwrite the memory that the profiles share, which no call may rely on."""
        with self._lock, self.engine.gpu:
            self._stream.fill(self._activations.pointer, byte, self._activations.size)

    def _run(
        self, feed: Mapping[str, Any], on_device: bool | None, profile: int | None, observe: Observer | None
    ) -> dict[str, Any]:
        key: list[Any] = [profile]
        values: list[Any] = []
        libraries: list[Library] = []
        for port in self.engine.inputs:
            value = feed[port.name]
            if type(value) is not np.ndarray or value.dtype != port.dtype:
                library = self._libraries.of(value)
                value = library.take(port, value) if library else host_input(port, value)
                if library and library not in libraries:
                    libraries.append(library)
            if port.on_host:
                key.append((value.shape, tuple(value.ravel().tolist())))
            else:
                key.append(value.shape)
                values.append(value)
        layout = self._layouts.get(tuple(key))
        if layout is None:
            layout = self._lay_out(tuple(key), observe)
        elif observe:
            observe(layout.shapes, layout.values)
        context = self.contexts[layout.profile]
        if on_device or (libraries and on_device is None):
            results = self._run_to_device(context, layout, values, libraries or [self._libraries.any])
        else:
            results = self._run_to_host(context, layout, values, libraries)
        return {port.name: results[port.name] for port in self.engine.outputs}

    def _run_to_host(
        self, context: ProfileContext, layout: Layout, values: list[Any], libraries: list[Library]
    ) -> dict[str, Any]:
        staging = self._staging
        addresses = self._place_inputs(layout, values, libraries)
        outputs = [staging.address(layout, slot) for slot in layout.outputs]
        context.enqueue(layout.whole or layout, (*addresses, *outputs))
        arrays = [
            (slot.port, staging.download(address, slot.shape, slot.port.engine_dtype, slot.corner))
            for slot, address in zip(layout.outputs, outputs, strict=True)
        ]
        if len(arrays) < len(self.engine.outputs):
            self._stream.wait()
            for port in self.engine.outputs:
                if port.on_host:
                    arrays.append((port, layout.host_tensors[port.engine_name].copy()))
                elif late := context.late_output(layout, port):
                    arrays.append((port, staging.download(*late, port.engine_dtype)))
        self._stream.wait()
        return {port.name: keep(array, port.dtype) for port, array in arrays}

    def _run_to_device(
        self, context: ProfileContext, layout: Layout, values: list[Any], libraries: list[Library]
    ) -> dict[str, Any]:
        library = libraries[0]
        results, outputs, cuts = {}, [], []
        # Before the streams are ordered: the caller's allocator reuses memory that its stream may still read.
        for slot in layout.outputs:
            results[slot.port.name], address = library.empty(
                (slot.corner or slot).shape, slot.port.engine_dtype
            )
            outputs.append(address if slot.size and not slot.corner else self._staging.address(layout, slot))
            if slot.corner:
                cuts.append((address, outputs[-1], slot.corner.blocks))
        context.enqueue(layout.whole or layout, (*self._place_inputs(layout, values, libraries), *outputs))
        for cut in cuts:
            self._stream.copy_out(*cut, to_host=False)
        self._stream.wait()
        for port in self.engine.outputs:
            if port.name not in results:
                move: Callable[[int, int, int], None]
                if port.on_host:
                    array = layout.host_tensors[port.engine_name]
                    source, shape, move = array.ctypes.data, array.shape, self._stream.upload
                else:
                    source, shape = context.late_output(layout, port) or (0, ())
                    move = self._stream.copy
                results[port.name], address = library.empty(shape, port.engine_dtype)
                library.order()
                move(address, source, results[port.name].nbytes)
                self._stream.wait()
            if port.dtype is not port.engine_dtype:
                results[port.name] = library.cast(results[port.name], port.dtype)
        return results

    def _place_inputs(self, layout: Layout, values: list[Any], libraries: list[Library]) -> list[int]:
        if not libraries and layout.input_bytes <= SMALL:
            return self._staging.upload_all(layout, values)
        for library in libraries:
            library.order()
        return [self._place(layout, slot, value) for slot, value in zip(layout.inputs, values, strict=True)]

    def _place(self, layout: Layout, slot: Slot, value: Any) -> int:
        if type(value) is not OnDevice:
            return self._staging.upload(layout, slot, value)
        if slot.corner:  # also where nothing is added, so that one CUDA graph serves every call
            return self._staging.copy_in(layout, slot, slot.corner, value.pointer)
        if slot.size and not value.pointer % ALIGNMENT:
            return value.pointer
        address = self._staging.address(layout, slot)
        self._stream.copy(address, value.pointer, slot.size)
        return address

    def _lay_out(self, key: tuple[Any, ...], observe: Observer | None) -> Layout:
        shapes, values, host_tensors = {}, {}, {}
        for port, part in zip(self.engine.inputs, key[1:], strict=True):
            shapes[port.name] = part[0] if port.on_host else part
            port.check_shape(shapes[port.name])
            if port.on_host:
                values[port.name] = part[1]
                host_tensors[port.engine_name] = np.array(part[1], port.engine_dtype)
        if observe:
            observe(shapes, values)
        layout = self._padded(shapes, values, host_tensors) if key[0] is None else None
        if layout is None:
            profile = (
                choose_profile(self.engine.result.profiles, shapes, values) if key[0] is None else key[0]
            )
            layout = self._completed(Layout(profile, shapes, values, host_tensors))
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[key] = layout
        return layout

    def _padded(
        self, shapes: dict[str, Shape], values: dict[str, Shape], host_tensors: dict[str, Any]
    ) -> Layout | None:
        if (padded := self._router.route(shapes, values)) is None:
            return None
        if padded.profile not in self._exact:
            self._exact[padded.profile] = self._completed(
                Layout(padded.profile, padded.shapes, values, host_tensors)
            )
        whole = self._exact[padded.profile]
        # An output whose size TensorRT learns only as it runs has no slot to cut.
        known = {slot.port.name for slot in whole.outputs}
        is_known = all(known.issuperset(step.dimension.outputs) for step in padded.steps)
        return whole.padded_from(shapes, padded) if is_known else None

    def _completed(self, layout: Layout) -> Layout:
        on_device = [(port, layout.shapes[port.name]) for port in self.engine.inputs if not port.on_host]
        layout.inputs, layout.input_bytes = pack(on_device, 0)
        with CAPTURES:
            self._context(layout.profile).complete(layout)
        return layout

    def _context(self, profile: int) -> ProfileContext:
        if profile not in self.contexts:
            needed = self.engine.activation_bytes(profile)
            if needed > self._activations.size:
                self._activations = DeviceBlock(self.engine.gpu, needed)
                for other in self.contexts.values():
                    other.use_memory(self._activations)
            profiles = self.engine.result.profiles
            exact = not profiles or is_exact(profiles[profile])
            context = ProfileContext(self.engine, profile, self._stream, self._specialization, exact=exact)
            context.use_memory(self._activations)
            self.contexts[profile] = context
        return self.contexts[profile]
