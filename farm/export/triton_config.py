"""`config.pbtxt`: an engine's inputs, outputs and profiles, as one of Triton's backends wants them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from google.protobuf.text_encoding import CEscape

from farm.errors import InputError
from farm.export import batching
from farm.records.results import BuildResult
from farm.records.signature import TensorSpec

TritonBackend = Literal["tensorrt", "python"]

_TYPES = {
    "bool": "TYPE_BOOL",
    "uint8": "TYPE_UINT8",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "float32": "TYPE_FP32",
}
_PYTHON_TYPES = _TYPES | {
    "uint16": "TYPE_UINT16",
    "uint32": "TYPE_UINT32",
    "uint64": "TYPE_UINT64",
    "int16": "TYPE_INT16",
    "float64": "TYPE_FP64",
    "string": "TYPE_STRING",
}
# Triton makes a context for each profile, and by default gives each the memory of the largest. See
# "Parameters" in the README of github.com/triton-inference-server/tensorrt_backend.
MEMORY_BY_PROFILE = """parameters {
  key: "execution_context_allocation_strategy"
  value { string_value: "ON_PROFILE_CHANGE" }
}
"""
# Otherwise Triton copies a tensor that is on the GPU to the host, and `Engine` copies it back.
_TENSORS_IN_PLACE = """parameters {
  key: "FORCE_CPU_ONLY_INPUT_TENSORS"
  value { string_value: "no" }
}
"""


@dataclass(frozen=True)
class Tensor:
    role: str
    name: str
    data_type: str
    dims: tuple[int, ...]  # the batch axis included; -1 where dynamic
    is_shape_tensor: bool
    is_ragged: bool = False  # Triton may batch requests whose other axes differ


@dataclass(frozen=True)
class Interface:
    """All that a config says of an engine. Engines with equal interfaces can share one."""

    tensors: tuple[Tensor, ...]
    profiles: int
    max_batch_size: int

    def difference(self, other: "Interface") -> str | None:
        if unlike := next((t for t in (*self.tensors, *other.tensors) if not self._shares(t, other)), None):
            return f"{unlike.role} {unlike.name}"
        if self.profiles != other.profiles:
            return f"the number of profiles, {self.profiles} and {other.profiles}"
        if self.max_batch_size != other.max_batch_size:
            return f"the largest batch, {self.max_batch_size} and {other.max_batch_size}"
        return None

    def _shares(self, tensor: Tensor, other: "Interface") -> bool:
        return tensor in self.tensors and tensor in other.tensors


def choose_batch_size(
    engine: BuildResult, wanted: bool | None, backend: TritonBackend = "tensorrt"
) -> tuple[int, str | None]:
    """max_batch_size and, if it is 0 of the farm's own accord, why."""
    if wanted is False:
        return 0, None
    if obstacle := batching.obstacle(engine):
        if wanted:
            raise InputError(f"Triton cannot batch this engine: {obstacle}", "leave out --batching")
        return 0, obstacle
    if not wanted:
        # The Python model joins only as many requests as fit a profile.
        if backend == "tensorrt" and (gap := batching.gap_in_profiles(engine.profiles)):
            return 0, gap
        if doubt := batching.doubt_of_axis(engine):
            return 0, f"{doubt}; if it is one, add --batching"
    return batching.largest_batch(engine.profiles), None


def interface_of(engine: BuildResult, max_batch_size: int, backend: TritonBackend = "tensorrt") -> Interface:
    describe = _plan_tensor if backend == "tensorrt" else _python_tensor
    tensors = (
        describe(engine, role, tensor)
        for role, listed in (("input", engine.inputs), ("output", engine.outputs))
        for tensor in listed
    )
    profiles = max(len(engine.profiles), 1) if backend == "tensorrt" else 0  # `Engine` chooses its own
    return Interface(tuple(dict.fromkeys(tensors)), profiles, max_batch_size)


def render_config(name: str, interface: Interface, plans: Mapping[int, str]) -> str:
    """`plans` gives the file for each compute capability that does not take model.plan."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', *_interface_lines(interface)]
    profiles = ", ".join(f'"{index}"' for index in range(interface.profiles))
    lines += ["instance_group {", "  kind: KIND_GPU", f"  profile: [{profiles}]", "}"]
    for capability, file in sorted(plans.items()):
        key = f"{capability // 10}.{capability % 10}"
        lines.append(f'cc_model_filenames {{ key: "{key}" value: {_quoted(file)} }}')
    return "\n".join(lines) + "\n" + MEMORY_BY_PROFILE


def render_python_config(name: str, interface: Interface) -> str:
    lines = [f"name: {_quoted(name)}", 'backend: "python"', *_interface_lines(interface)]
    lines += ["instance_group {", "  kind: KIND_GPU", "}"]
    if interface.max_batch_size > 1:  # the TensorRT backend turns this on by itself, and this one does not
        lines.append("dynamic_batching {}")
    return "\n".join(lines) + "\n" + _TENSORS_IN_PLACE


def _interface_lines(interface: Interface) -> Iterator[str]:
    yield f"max_batch_size: {interface.max_batch_size}"
    for tensor in interface.tensors:
        fields = _fields(tensor, is_batched=interface.max_batch_size > 0)
        yield from (f"{tensor.role} {{", *(f"  {field}" for field in fields), "}")


def _python_tensor(engine: BuildResult, role: str, tensor: TensorSpec) -> Tensor:
    """It has the model's own name and type. Triton has no scalars, so one travels with the shape [1]."""
    if tensor.dtype not in _PYTHON_TYPES:
        raise _unservable(role, tensor, f"it has no type {tensor.dtype}")
    shape = tensor.shape
    if shape is None:  # Triton holds inputs to their rank, and not this backend's outputs
        bounds = engine.profiles[0].get(tensor.name) if engine.profiles and role == "input" else None
        shape = (None,) * (len(bounds.min) if bounds and bounds.kind == "shape" else 1)
    dims = tuple(size if isinstance(size, int) and size else -1 for size in shape)
    fills = (dimension.inputs.get(tensor.name) for dimension in engine.padding.values())
    is_ragged = role == "input" and any(fill and 0 not in fill.axes for fill in fills)
    return Tensor(
        role,
        tensor.name,
        _PYTHON_TYPES[tensor.dtype],
        dims or (1,),
        is_shape_tensor=False,
        is_ragged=is_ragged,
    )


def _plan_tensor(engine: BuildResult, role: str, tensor: TensorSpec) -> Tensor:
    binding = next((b for b in engine.bindings if (b.role, b.name) == (role, tensor.name)), None)
    name, dtype = (binding.engine_name, binding.engine_dtype) if binding else (tensor.name, tensor.dtype)
    bounds = engine.profiles[0].get(tensor.name) if engine.profiles and role == "input" else None
    is_shape_tensor = bounds is not None and bounds.kind == "values"
    if fault := _fault(tensor, dtype, is_shape_tensor):
        raise _unservable(role, tensor, fault)
    dims = tuple(size if isinstance(size, int) else -1 for size in tensor.shape or ())
    if bounds and is_shape_tensor:
        dims = (len(bounds.min),)
    return Tensor(role, name, _TYPES[dtype], dims, is_shape_tensor)


def _unservable(role: str, tensor: TensorSpec, fault: str) -> InputError:
    fix = f"--freeze {tensor.name}=VALUE" if role == "input" else "--outputs that leave it out"
    python = "export with --backend python, " if tensor.dtype in _PYTHON_TYPES else ""
    whose = "'s own backend" if python else ""
    return InputError(
        f"Triton{whose} cannot serve {role} {tensor.name}: {fault}",
        f"{python}change it in the model, or submit with {fix}",
        code="not-servable",
    )


def _fault(tensor: TensorSpec, dtype: str, is_shape_tensor: bool) -> str | None:
    if dtype not in _TYPES:
        return f"it has no type {dtype}"
    if tensor.shape is None:
        return "its rank is not known"
    if not tensor.shape:
        return "it is a scalar, and Triton needs at least one axis, as in [1]"
    if 0 in tensor.shape:
        return f"it is always empty, with the shape {tensor.describe_shape()}"
    if is_shape_tensor and len(tensor.shape) > 1:
        return "it is a shape tensor with more than one axis"
    return None


def _fields(tensor: Tensor, *, is_batched: bool) -> Iterator[str]:
    dims = tensor.dims[1:] if is_batched else tensor.dims
    yield f"name: {_quoted(tensor.name)}"
    yield f"data_type: {tensor.data_type}"
    yield f"dims: {list(dims or [1])}"
    if not dims:  # one value for each row of the batch
        yield "reshape { shape: [] }"
    if tensor.is_shape_tensor:
        yield "is_shape_tensor: true"
    if tensor.is_ragged and is_batched:
        yield "allow_ragged_batch: true"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
