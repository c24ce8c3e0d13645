"""The little of CUDA's driver API that running an engine needs. Every status is checked."""

import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from cuda.bindings import driver

from farm.runtime.blocks import Block
from farm.runtime.driver import NEEDS_A_GPU, NEEDS_A_NEWER_DRIVER
from farm.runtime.errors import ExecutionError, GpuMemoryError, NoGpuError
from farm.runtime.gate import CAPTURES

LEGACY_STREAM = 1

_Status = driver.CUresult
_FILLERS = {1: driver.cuMemsetD8Async, 2: driver.cuMemsetD16Async, 4: driver.cuMemsetD32Async}


def call(function: Any, *arguments: Any) -> Any:
    """What a driver function returns beside its status."""
    try:
        result = function(*arguments)
    except RuntimeError as error:  # the bindings found no driver, or not this function in it
        raise NoGpuError(f"NVIDIA's driver cannot be used: {error}", NEEDS_A_NEWER_DRIVER) from error
    if result[0]:
        raise _failure(function, result[0])
    return result[-1]


def _failure(function: Any, status: Any) -> ExecutionError:
    message = f"{function.__name__} failed: {_describe(status)}"
    if status == _Status.CUDA_ERROR_OUT_OF_MEMORY:
        return GpuMemoryError(message, "free some GPU memory, or build with a smaller max shape")
    return ExecutionError(message, "after a fault inside a kernel, the process must be restarted")


def _describe(status: Any) -> str:
    unknown, text = driver.cuGetErrorString(status)
    return str(status.name) if unknown else f"{text.decode()} ({status.name})"


class Gpu:
    """A device. Inside `with`, its primary context, which Torch and CuPy use too, is the thread's."""

    def __init__(self, index: int) -> None:
        try:
            call(driver.cuInit, 0)
        except ExecutionError as error:
            raise NoGpuError(f"there is no usable GPU here: {error.message}", NEEDS_A_GPU) from error
        if not 0 <= index < (count := call(driver.cuDeviceGetCount)):
            raise NoGpuError(f"there is no GPU {index}: {count} can be seen", "GPUs are counted from 0")
        device, attribute = call(driver.cuDeviceGet, index), driver.CUdevice_attribute
        major = call(
            driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
        )
        minor = call(
            driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
        )
        self.index = index
        self.name: str = call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.capability: int = 10 * major + minor
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        self._process = os.getpid()

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        call(driver.cuCtxPopCurrent)

    def __str__(self) -> str:
        return f"{self.name} (sm{self.capability})"

    def wait_until_idle(self) -> None:
        with CAPTURES:
            call(driver.cuCtxSynchronize)

    def release_with(self, owner: object, function: Any, handle: Any, *kept: object) -> None:
        """Call `function(handle)` when `owner` is collected. `kept` lives until then."""
        weakref.finalize(owner, self._release, function, handle, kept).atexit = False

    def _release(self, function: Any, handle: Any, _kept: object) -> None:
        if os.getpid() != self._process:  # a forked child has the objects, and not what they stand for
            return
        try:
            with self:
                call(function, handle)
        except ExecutionError as error:  # there is no caller to raise it to
            logging.getLogger("farm").warning("%s", error.message)


@cache
def open_gpu(index: int) -> Gpu:
    return Gpu(index)


def gpu_holding(pointer: int) -> int:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call(driver.cuPointerGetAttribute, attribute, pointer))


class Graph:
    """Work that was captured from a stream, to be launched again in one call."""

    def __init__(self, gpu: Gpu, captured: Any) -> None:
        try:
            self.handle = call(driver.cuGraphInstantiate, captured, 0)
        finally:
            call(driver.cuGraphDestroy, captured)
        gpu.release_with(self, driver.cuGraphExecDestroy, self.handle)


class Stream:
    """Use it with its GPU entered."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        gpu.release_with(self, driver.cuStreamDestroy, self._stream)
        self._event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        gpu.release_with(self, driver.cuEventDestroy, self._event)
        self.handle = int(self._stream)

    def follow(self, other: int) -> None:
        """Hold later work here until all that is now on another stream is done."""
        (status,) = driver.cuStreamQuery(other)
        if not status:  # it is idle, and asking costs less than an event
            return
        if status != _Status.CUDA_ERROR_NOT_READY:
            raise _failure(driver.cuStreamQuery, status)
        call(driver.cuEventRecord, self._event, other)
        call(driver.cuStreamWaitEvent, self._stream, self._event, 0)

    def upload(self, device: int, host: int, size: int) -> None:
        if size:
            call(driver.cuMemcpyHtoDAsync, device, host, size, self._stream)

    def download(self, host: int, device: int, size: int) -> None:
        if size:
            call(driver.cuMemcpyDtoHAsync, host, device, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            call(driver.cuMemcpyDtoDAsync, target, source, size, self._stream)

    def fill(self, target: int, byte: int, size: int) -> None:
        if size:
            call(driver.cuMemsetD8Async, target, byte, size, self._stream)

    def fill_with(self, target: int, pattern: bytes, size: int) -> None:
        """`pattern` has 1, 2 or 4 bytes."""
        if size:
            number = int.from_bytes(pattern, sys.byteorder)
            call(_FILLERS[len(pattern)], target, number, size // len(pattern), self._stream)

    def copy_in(self, padded: int, source: int, blocks: Iterable[Block]) -> None:
        """From an array on the device to the corner of a larger one."""
        for block in blocks:
            target, start = padded + block.padded_offset, source + block.offset
            self._copy_rows(target, block.pitch, start, block.width, block, to_host=False)

    def copy_out(self, target: int, padded: int, blocks: Iterable[Block], *, to_host: bool) -> None:
        """From the corner of an array on the device to an array of its own."""
        for block in blocks:
            start, source = target + block.offset, padded + block.padded_offset
            self._copy_rows(start, block.width, source, block.pitch, block, to_host=to_host)

    def _copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, block: Block, *, to_host: bool
    ) -> None:
        if block.rows == 1:
            (self.download if to_host else self.copy)(target, source, block.width)
            return
        rows, kinds = driver.CUDA_MEMCPY2D(), driver.CUmemorytype
        rows.srcMemoryType, rows.srcDevice, rows.srcPitch = kinds.CU_MEMORYTYPE_DEVICE, source, source_pitch
        if to_host:
            rows.dstMemoryType, rows.dstHost = kinds.CU_MEMORYTYPE_HOST, target
        else:
            rows.dstMemoryType, rows.dstDevice = kinds.CU_MEMORYTYPE_DEVICE, target
        rows.dstPitch, rows.WidthInBytes, rows.Height = target_pitch, block.width, block.rows
        call(driver.cuMemcpy2DAsync, rows, self._stream)

    def launch(self, graph: Graph) -> None:
        call(driver.cuGraphLaunch, graph.handle, self._stream)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self._stream)

    def capture(self, enqueue: Callable[[], bool]) -> Graph | None:
        """Record what `enqueue` puts on this stream, without running it. None if it cannot be recorded.

        Where there are other threads, hold `CAPTURES.alone`.
        """
        # Relaxed, so that other threads, and finalizers in this one, may allocate and free.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            enqueued = enqueue()
        finally:
            failed, captured = driver.cuStreamEndCapture(self._stream)
        if failed:
            return None
        if not enqueued:
            call(driver.cuGraphDestroy, captured)
            return None
        return Graph(self.gpu, captured)
