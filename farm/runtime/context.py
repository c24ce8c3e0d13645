"""One profile's execution context."""

import threading
from typing import Any

import numpy as np

from farm.errors import InputError
from farm.host.tensorrt_api import Specialization, may_capture
from farm.runtime.cuda import Graph, Stream
from farm.runtime.errors import ExecutionError, GpuMemoryError
from farm.runtime.gate import CAPTURES
from farm.runtime.layout import Layout, pack
from farm.runtime.loading import LoadedEngine, is_out_of_memory
from farm.runtime.memory import DeviceBlock, size_class, trim_host_memory
from farm.runtime.ports import Port, Shape
from farm.runtime.replays import Addresses, Replays

_CAPTURE_PATIENCE_SECONDS = 0.05  # another engine may be compiling, and all the rest wait meanwhile


class LateOutputs:
    """Memory for the outputs whose shapes depend on the data. TensorRT asks for it as it runs."""

    def __init__(self, engine: LoadedEngine) -> None:
        self.blocks: dict[str, DeviceBlock] = {}
        self.shapes: dict[str, Shape] = {}
        self.errors: list[ExecutionError] = []  # one cannot be raised through TensorRT
        blocks, shapes, errors, gpu = self.blocks, self.shapes, self.errors, engine.gpu

        def reallocate(_: Any, name: str, _memory: int, size: int, *_rest: int) -> int:
            try:
                if name not in blocks or blocks[name].size < size:
                    blocks[name] = DeviceBlock(gpu, size_class(size))
            except ExecutionError as error:
                errors.append(error)
                return 0
            return blocks[name].pointer

        def notify_shape(_: Any, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

        methods = {"reallocate_output": reallocate, "reallocate_output_async": reallocate}
        base = engine.tensorrt.module.IOutputAllocator
        self.allocator = type("Allocator", (base,), {**methods, "notify_shape": notify_shape})()


class ProfileContext:
    def __init__(
        self, engine: LoadedEngine, index: int, stream: Stream, specialization: Specialization, *, exact: bool
    ) -> None:
        self._specialization = specialization
        self._engine = engine
        self._factory = engine.factory_for(index)
        self._index = index
        self._stream = stream
        # Each graph is kept with its layout, whose shape tensors it may read.
        self.replays: Replays[tuple[Graph, Layout]] | None = None
        if not any(port.on_host for port in engine.outputs):
            self.replays = Replays(exact=exact)
        self._activations: DeviceBlock | None = None
        self.late: LateOutputs | None = None
        self._late_names: set[str] = set()
        self._context: Any = None
        self._shape_changes = 0
        self._thread = threading.get_ident()  # the one that made the context
        self._layout: Layout | None = None  # what the context was last told
        self._addresses: Addresses | None = None
        self._create()

    @property
    def graphs(self) -> int:
        return len(self.replays.graphs) if self.replays else 0

    @property
    def is_known_to_end(self) -> bool:
        """Whether it has no loop, which made-up inputs might keep going. Only TensorRT-RTX can tell."""
        return self._engine.tensorrt.flavour == "rtx" and may_capture(self._context, self._stream.handle)

    def use_memory(self, activations: DeviceBlock) -> None:
        self._drop_graphs()  # they hold the old address
        self._activations = activations
        if self._context is not None:
            self._context.set_device_memory(activations.pointer, activations.size)

    def complete(self, layout: Layout) -> None:
        """Add the outputs to a layout that has the inputs."""
        self._set_shapes(layout)
        known = []
        for port in self._engine.outputs:
            shape = tuple(self._context.get_tensor_shape(port.engine_name))
            if port.on_host:
                layout.host_tensors[port.engine_name] = np.empty(shape, port.engine_dtype)
                self._set_address(port.engine_name, layout.host_tensors[port.engine_name].ctypes.data)
            elif -1 in shape or port.engine_name in self._late_names:
                self._allocate_late(port.engine_name)
            else:
                known.append((port, shape))
        layout.outputs, layout.total_bytes = pack(known, layout.input_bytes)

    def enqueue(self, layout: Layout, addresses: Addresses) -> None:
        """`addresses` has one for each of the layout's inputs, then each of its outputs."""
        replays = self.replays
        if replays and (replays.exact or layout is self._layout) and (found := replays.find(addresses)):
            self._stream.launch(found[0])
            return
        with CAPTURES:
            self._execute(layout, addresses)
        if replays and replays.is_due(addresses):
            self._capture(replays, layout, addresses)

    def late_output(self, layout: Layout, port: Port) -> tuple[int, Shape] | None:
        """The address and shape of an output that the layout has no slot for, once the stream is done."""
        if self.late is None or any(slot.port is port for slot in layout.outputs):
            return None
        block = self.late.blocks.get(port.engine_name)
        return block.pointer if block else 0, self.late.shapes[port.engine_name]

    def _execute(self, layout: Layout, addresses: Addresses) -> None:
        if layout is not self._layout:
            self._set_shapes(layout)
        if addresses != self._addresses:
            self._addresses = None
            for slot, address in zip(layout.inputs + layout.outputs, addresses, strict=True):
                self._set_address(slot.port.engine_name, address)
            self._addresses = addresses
        if not self._context.execute_async_v3(self._stream.handle):
            raise (
                self.late.errors.pop() if self.late and self.late.errors else self._failure("run the engine")
            )

    def _capture(self, replays: Replays[tuple[Graph, Layout]], layout: Layout, addresses: Addresses) -> None:
        handle = self._stream.handle
        self._stream.wait()
        with CAPTURES.alone(_CAPTURE_PATIENCE_SECONDS) as is_alone:
            if not (is_alone and may_capture(self._context, handle)):  # for now, or for good
                replays.postpone()
            elif graph := self._stream.capture(lambda: bool(self._context.execute_async_v3(handle))):
                replays.keep(addresses, (graph, layout))
            else:  # loops and conditions need the host; the attempt may have left the context half way
                self.replays = None
                self._create()

    def _drop_graphs(self) -> None:
        if self.replays:
            self.replays.graphs.clear()

    def _create(self) -> None:
        """Start afresh. The old context goes first, so that the new one takes its place in memory.

        If that fails, the next call tries again.
        """
        self._drop_graphs()
        self._context = self._layout = self._addresses = None
        self._engine.tensorrt.take_errors()
        context = self._factory.create(self._specialization)
        if context is None:
            raise self._failure("make an execution context")
        if self._index and not context.set_optimization_profile_async(self._index, self._stream.handle):
            raise self._failure(f"select profile {self._index}")
        self._context, self._shape_changes = context, 0
        if self._activations:
            self.use_memory(self._activations)
        for name in self._late_names:
            self._allocate_late(name)

    def _renew(self) -> None:
        """Free the host memory that the context has kept from its changes of shape."""
        self._create()
        # malloc keeps it for the thread that had it, so a pool of threads would in time hold a copy each.
        if self._thread != threading.get_ident():
            self._thread = threading.get_ident()
            trim_host_memory()

    def _allocate_late(self, name: str) -> None:
        self.replays = None
        self.late = self.late or LateOutputs(self._engine)
        self._late_names.add(name)
        self._set_address(name, 0)
        if not self._context.set_output_allocator(name, self.late.allocator):
            raise self._failure(f"take an allocator for {name}")

    def _set_shapes(self, layout: Layout) -> None:
        if self.replays:
            self.replays.leave_shape()
        if self._context is None or self._shape_changes >= self._factory.shape_changes_allowed:
            self._renew()
        self._shape_changes += 1
        self._layout = None
        accepted = all(
            self._context.set_input_shape(port.engine_name, layout.shapes[port.name])
            for port in self._engine.dynamic_inputs
        )
        for name, array in layout.host_tensors.items():
            self._set_address(name, array.ctypes.data)
        try:
            # A layout with outputs has been through this, and it is slow.
            accepted = accepted and (bool(layout.total_bytes) or not self._context.infer_shapes())
        except RuntimeError:
            accepted = False
        if not accepted:
            given = ", ".join(
                f"{name} {list(sizes)}" for name, sizes in (layout.shapes | layout.values).items()
            )
            raise InputError(
                f"the model cannot run {given}: {self._reason()}",
                "each input is inside the profile; check that they agree with one another",
                code="wrong-shape",
            )
        self._layout = layout

    def _set_address(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            raise self._failure(f"take the address of {name}")

    def _failure(self, action: str) -> ExecutionError:
        reason = self._reason()
        kind = GpuMemoryError if is_out_of_memory(reason) else ExecutionError
        return kind(f"TensorRT could not {action}: {reason}")

    def _reason(self) -> str:
        return "; ".join(dict.fromkeys(self._engine.tensorrt.take_errors())) or "it gave no reason"
