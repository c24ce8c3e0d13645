"""The array libraries whose GPU tensors are used in place. None is imported: the caller has done that."""

import math
import sys
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from farm.errors import InputError
from farm.runtime import dlpack
from farm.runtime.cuda import LEGACY_STREAM, Stream, gpu_holding
from farm.runtime.device_array import DeviceArray
from farm.runtime.host_arrays import host_input, wrong_type
from farm.runtime.memory import DeviceBlock, Pool
from farm.runtime.ports import Port, Shape

_SPARE_BYTES = 512 << 20


@dataclass(slots=True)
class OnDevice:
    """Contiguous, and of the engine's type."""

    pointer: int
    shape: Shape
    owner: object


class Library(Protocol):
    def take(self, port: Port, value: Any) -> OnDevice | NDArray[Any]:
        """An input where it lies, or on the host if it has to go there."""

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        """A new array, and its address."""

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any: ...

    def order(self) -> None:
        """Put the engine's stream behind the caller's."""


class Torch:
    def __init__(self, stream: Stream) -> None:
        self._torch = torch = sys.modules["torch"]
        self._stream = stream
        self._index = stream.gpu.index
        self._device = torch.device("cuda", self._index)
        self._dtype = cache(lambda dtype: getattr(torch, dtype.name))

    def take(self, port: Port, value: Any) -> OnDevice | NDArray[Any]:
        if port.on_host:
            return host_input(port, value)
        if value.get_device() != self._index:
            raise _other_gpu(port, value.get_device(), self._stream)
        if value.dtype != self._dtype(port.dtype):
            given, value = value, self.cast(value, port.dtype)
            if given.is_complex() or (
                port.dtype.kind in "iub" and not (value.to(given.dtype) == given).all()
            ):
                raise wrong_type(port, given.dtype)
        if port.engine_dtype is not port.dtype:
            value = self.cast(value, port.engine_dtype)
        value = value.contiguous()
        return OnDevice(value.data_ptr(), tuple(value.shape), value)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        tensor = self._torch.empty(shape, dtype=self._dtype(dtype), device=self._device)
        return tensor, tensor.data_ptr()

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.to(self._dtype(dtype))

    def order(self) -> None:
        # As Triton does. The public call builds a Stream object, which costs 2% of a small model's time.
        self._stream.follow(self._torch._C._cuda_getCurrentRawStream(self._index))


class CuPy:
    def __init__(self, stream: Stream) -> None:
        self._cupy = sys.modules["cupy"]
        self._stream = stream

    def take(self, port: Port, value: Any) -> OnDevice | NDArray[Any]:
        if port.on_host:
            return host_input(port, value.get())
        if value.device.id != self._stream.gpu.index:
            raise _other_gpu(port, value.device.id, self._stream)
        if value.dtype != port.dtype:
            given, value = value, value.astype(port.dtype)
            if given.dtype.kind == "c" or (port.dtype.kind in "iub" and not (value == given).all()):
                raise wrong_type(port, given.dtype)
        value = value.astype(port.engine_dtype, order="C", copy=False)
        return OnDevice(value.data.ptr, value.shape, value)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, int]:
        array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.astype(dtype)

    def order(self) -> None:
        self._stream.follow(self._cupy.cuda.get_current_stream().ptr)


class AnyLibrary:
    """Takes whatever speaks DLPack or the CUDA array interface, and gives `DeviceArray`s.

    It has no kernels, so an array that must be cast or made contiguous goes through the host.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._pool = Pool(partial(DeviceBlock, stream.gpu), _SPARE_BYTES)

    def take(self, port: Port, value: Any) -> OnDevice | NDArray[Any]:
        owner, strides = value, None
        if isinstance(value, DeviceArray):
            pointer, shape, dtype, gpu = value.pointer, value.shape, value.dtype, value.gpu.index
        elif hasattr(value, "__dlpack__"):
            gpu = value.__dlpack_device__()[1]
            owner = value.__dlpack__(stream=self._stream.handle)  # the producer orders the streams
            pointer, shape, strides, dtype = dlpack.read(owner)
        else:
            fields = value.__cuda_array_interface__
            pointer, shape, strides = fields["data"][0], tuple(fields["shape"]), fields.get("strides")
            dtype = np.dtype(fields["typestr"])
            if dtype.kind == "V" and dtype.itemsize == port.dtype.itemsize:  # bfloat16 has no letter
                dtype = port.dtype
            gpu = gpu_holding(pointer) if pointer else self._stream.gpu.index
            self._stream.follow(fields.get("stream") or LEGACY_STREAM)
        if gpu != self._stream.gpu.index:
            raise _other_gpu(port, gpu, self._stream)
        usable = dtype == port.dtype == port.engine_dtype and not port.on_host
        if usable and is_contiguous(shape, strides, dtype.itemsize):
            return OnDevice(pointer, shape, owner)
        return host_input(port, self._download(pointer, shape, strides, dtype))

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[DeviceArray, int]:
        lease = self._pool.take(math.prod(shape) * dtype.itemsize)
        if lease.block.shared:  # its last user may still have reads queued, on a stream unknown to us
            self._stream.gpu.wait_until_idle()
            lease.block.shared = False
        return DeviceArray(self._stream.gpu, lease, shape, dtype), lease.block.pointer

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return self.from_host(array.numpy().astype(dtype))

    def order(self) -> None:
        """Each input has seen to that."""

    def from_host(self, array: NDArray[Any]) -> DeviceArray:
        array = np.asarray(array, order="C")
        result, pointer = self.empty(array.shape, array.dtype)
        self._stream.upload(pointer, array.ctypes.data, array.nbytes)
        self._stream.wait()
        return result

    def _download(
        self, pointer: int, shape: Shape, strides: Shape | None, dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        if strides is None or 0 in shape:
            array = span = np.empty(shape, dtype)
            before = 0
        else:
            reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
            before = -sum(reach for reach in reaches if reach < 0)
            span = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
            array = np.ndarray(shape, dtype, span, before, strides)
        self._stream.download(span.ctypes.data, pointer - before, span.nbytes)
        self._stream.wait()
        return array


class Libraries:
    def __init__(self, stream: Stream) -> None:
        self.any = AnyLibrary(stream)
        self._stream = stream
        self._torch: Torch | None = None
        self._cupy: CuPy | None = None

    def of(self, value: Any) -> Library | None:
        """None for a value in host memory."""
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            if not value.is_cuda:
                return None
            self._torch = self._torch or Torch(self._stream)
            return self._torch
        if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
            self._cupy = self._cupy or CuPy(self._stream)
            return self._cupy
        if hasattr(value, "__dlpack_device__"):
            return self.any if value.__dlpack_device__()[0] in dlpack.ON_GPU else None
        return self.any if hasattr(value, "__cuda_array_interface__") else None


def is_contiguous(shape: Shape, strides: Shape | None, itemsize: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != itemsize:
            return False
        itemsize *= size
    return True


def _other_gpu(port: Port, index: int, stream: Stream) -> InputError:
    return InputError(
        f"{port.name} is on GPU {index}, and the engine is on GPU {stream.gpu.index}",
        f"move the tensor, or load the engine with device={index}",
    )
