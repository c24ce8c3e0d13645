"""Tensors on their way between Triton's Python backend and `Engine`.

Numbers travel by DLPack. That carries bfloat16 and GPU memory, and it is right even in a Triton such as
2.51, whose own conversion garbles every array under NumPy 2: see pull request 384 of
github.com/triton-inference-server/python_backend.
"""

import ctypes
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]
from cuda.bindings import driver
from numpy.typing import NDArray

from farm.errors import InputError
from farm.records.signature import TensorSpec
from farm.runtime import dlpack
from farm.runtime.cuda import call, open_gpu
from farm.runtime.device_array import DeviceArray

_CONSUMED = b"used_dltensor"  # a capsule keeps only a pointer to its name
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


def read_input(tensor: Any, spec: TensorSpec, gpu: int | None) -> Any:
    """An array that is valid while the request is. A tensor that lies on `gpu` stays there."""
    if spec.dtype == "string":
        array = _decoded(spec.name, tensor.as_numpy())
    elif tensor.is_cpu():
        array = dlpack.host_array(tensor.to_dlpack())
    elif tensor.__dlpack_device__()[1] == gpu and spec.shape != ():
        return tensor
    else:
        array = _downloaded(tensor)
    return array.reshape(()) if spec.shape == () and array.size == 1 else array


def write_output(name: str, value: Any) -> Any:
    if isinstance(value, DeviceArray):
        if value.shape and value.nbytes:
            return _handed_over(name, value.__dlpack__())
        value = value.numpy()
    array = np.ascontiguousarray(value)  # which also gives a scalar the shape [1]
    if array.dtype.kind in "UO":
        return triton.Tensor(name, array.astype(object))
    return _handed_over(name, dlpack.write(array, array.ctypes.data, array.shape, array.dtype, None))


def takes_strings() -> bool:
    """Strings have no way round Triton's own conversion, so try that."""
    probe = np.arange(2, dtype=np.uint8)
    return bool((write_output("probe", probe).as_numpy() == probe).all())


def _handed_over(name: str, capsule: object) -> Any:
    tensor = triton.Tensor.from_dlpack(name, capsule)
    # Triton calls it "used_dlpack", which is not the standard's word, and which NumPy 1 crashes on.
    _rename(capsule, _CONSUMED)
    return tensor


def _decoded(name: str, array: NDArray[Any]) -> NDArray[Any]:
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} holds bytes that are not text: {error}", "send UTF-8") from None


def _downloaded(tensor: Any) -> NDArray[Any]:
    capsule = tensor.to_dlpack()
    pointer, shape, _, dtype = dlpack.read(capsule)
    array = np.empty(shape, dtype)
    if array.size:
        with open_gpu(tensor.__dlpack_device__()[1]):
            call(driver.cuMemcpyDtoH, array.ctypes.data, pointer, array.nbytes)
    return array
