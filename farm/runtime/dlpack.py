"""Read and write DLPack capsules."""

import ctypes
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

from farm.errors import InputError

CUDA = 2
ON_GPU = (CUDA, 13)  # 13 is managed memory

# By DLPack's type code and bits.
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    **{(0, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): np.dtype("bfloat16"),
    (6, 8): np.dtype("bool"),
    (10, 8): np.dtype("float8_e4m3fn"),
}
_CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def read(capsule: object) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, np.dtype[Any]]:
    """A capsule's address, shape, strides in bytes and type. They hold while the capsule is kept."""
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"DLPack type {tensor.code} of {tensor.bits} bits is not one that an engine takes")
    axes = range(tensor.ndim)
    strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in axes) if tensor.strides else None
    return (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[axis] for axis in axes), strides, dtype


class _Address:
    def __init__(self, owner: object, pointer: int, shape: tuple[int, ...], itemsize: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": f"<u{itemsize}",
            "data": (pointer, False),
        }


def host_array(capsule: object) -> NDArray[Any]:
    """A view of a capsule's contiguous host memory. NumPy's own `from_dlpack` refuses bfloat16."""
    pointer, shape, _, dtype = read(capsule)
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(_Address(capsule, pointer, shape, dtype.itemsize)).view(dtype)


def write(
    owner: object, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], gpu: int | None
) -> object:
    """A capsule for memory on a GPU or, with None, on the host. It keeps `owner` alive.

    NumPy makes it, without reading the memory, so that its deleter is native code: a consumer may call
    that from any thread, even as the interpreter exits.
    """
    capsule = np.asarray(_Address(owner, pointer, shape, dtype.itemsize)).__dlpack__()
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    tensor.code = _CODES[dtype]
    if gpu is not None:
        tensor.device_type, tensor.device_id = CUDA, gpu
    return capsule
